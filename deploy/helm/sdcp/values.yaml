# docs/containers.md says how to make the Secrets and the volume that these values name.

images:
  gateway: sdcp-gateway:0.3.0
  triton: sdcp-triton:0.3.0
  pullPolicy: IfNotPresent
  pullSecrets: []  # such as [{name: registry}]

models:
  # Required: the source of a volume that holds what `sdcp repo build` wrote, such as
  # {persistentVolumeClaim: {claimName: sdcp-models}}. Pods on several nodes read it.
  volume: {}
  # Further models, by an ID that goes into their pods' names. Every key of one is optional.
  extra: {}
  #   coder:
  #     name: my-coder  # for clients. Without it, the model waits for `sdcp model add`
  #     volume: {}  # holds its repository. Without it, that is in extra/coder of the volume above
  #     api: {generation_config: "off"}  # and max_model_len, model_digest and draft_digests
  #     verifier: {replicas: 2}
  #     drafter: {replicas: 1}  # without this table, it has no drafters of its own
  # Those two tables take the keys of verifier and drafter below. Each key, and each key in triton,
  # replaces the value there. Only replicas is not inherited: without it there is one pod, until
  # an autoscaler or `kubectl scale` decides otherwise.

# The routers of other clusters that the front ends also use, by a name that must never change:
# {b: ["https://b-router-0.b.NAMESPACE.svc.cluster.local:9443"]}
shards: {}
# The names of those that are being retired. They get no answer that another shard can give.
drainingShards: []

etcd:
  endpoints: []  # required: every member, as HOST:PORT
  tlsSecret: sdcp-etcd  # a client certificate: ca.crt, tls.crt and tls.key

# The object store, for stored answers and level 3 of the cache. Without a location, each cache
# claims a volume for its answers, and keeps its pages on the node's disk until the pod ends.
store:
  location: ""  # s3://BUCKET/PREFIX. Each cache adds its pod's name for its pages
  endpoint: ""  # for a store other than AWS
  credentialsSecret: ""  # its keys become the caches' variables, such as AWS_ACCESS_KEY_ID
  caSecret: ""  # ca.crt, for an endpoint under a private CA
  volume:
    size: 10Gi  # of each claim
    storageClassName: ""  # "" is the cluster's default class
    allowFewerCaches: false  # true lets cache.replicas fall, which hides those caches' answers

api:
  name: target  # the model's name for clients
  keysSecret: sdcp-api-keys  # keys.txt, with one key a line
  allowUnauthenticated: false  # true serves the API with no keys
  tlsSecret: ""  # tls.crt and tls.key. Without it, the API is plain HTTP
  serviceType: ClusterIP
  serviceAnnotations: {}

certificates:
  # With a name here, cert-manager's csi-driver gives each pod its certificate. Without one, they
  # are in the Secrets that deploy/helm/make-secrets writes.
  issuer: {name: "", kind: Issuer, group: cert-manager.io}
  duration: 720h

clusterDomain: cluster.local

# For every gateway: see docs/configuration.md. A pod's grace period follows drain_s, and a
# front end's follows finish_s. The table api takes the keys of a further model's api, for the first.
settings:
  timing: {drain_s: 20, finish_s: 600}
  limits: {}

# Each role also takes nodeSelector, tolerations, affinity, topologySpreadConstraints,
# priorityClassName, runtimeClassName, serviceAccountName and podAnnotations.
# maxUnavailable is its disruption budget.
frontend:
  replicas: 2
  maxUnavailable: 1
  resources: {requests: {cpu: 250m, memory: 384Mi}}
router:
  replicas: 2
  maxUnavailable: 1
  resources: {requests: {cpu: 100m, memory: 256Mi}}
cache:
  replicas: 2
  maxUnavailable: 1
  resources: {requests: {cpu: 250m, memory: 1Gi}}  # limits.cache_mb, and the gateway itself
verifier:
  replicas: 2  # null leaves the number to an autoscaler, here and for drafters
  maxUnavailable: 1
  resources: {requests: {cpu: 500m, memory: 384Mi}}
  triton:
    image: ""  # in place of images.triton, as in deploy/helm/vllm.yaml
    # For the default models on a CPU. For a GPU, add limits: {nvidia.com/gpu: 1}.
    # On a CPU, the KV pool grows towards the model's context only within the memory requested.
    resources: {requests: {cpu: "2", memory: 8Gi}}
    sharedMemory: 1Gi
    loadSeconds: 900  # it is restarted if its model takes longer to load
drafter:
  replicas: 2
  maxUnavailable: 1
  resources: {requests: {cpu: 250m, memory: 384Mi}}
  triton:
    resources: {requests: {cpu: "1", memory: 2Gi}}
    sharedMemory: 1Gi
    loadSeconds: 900

# An idle pod in which to run `sdcp model`. Whoever may exec in it has an operator's rights.
# It also takes nodeSelector, tolerations, affinity, serviceAccountName and podAnnotations.
operator:
  enabled: false
  resources: {requests: {cpu: 10m, memory: 64Mi}}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# The lists hold NetworkPolicy peers. An empty one admits nobody.
networkPolicy:
  enabled: true
  apiFrom: [{namespaceSelector: {}}]  # any pod. Clients behind a load balancer need an ipBlock
  metricsFrom: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  operatorsFrom: []  # who may call the gateways, besides each other: operators, and other releases' front ends
  extraEgress: []  # rules for every pod

podMonitor:
  enabled: false  # needs the Prometheus Operator
  interval: 15s
  labels: {}  # those that your Prometheus selects by
