# docs/containers.md says how to make the Secrets and the volume that these values name.

images:
  gateway: sdcp-gateway:0.2.0
  triton: sdcp-triton:0.2.0
  pullPolicy: IfNotPresent
  pullSecrets: []  # such as [{name: registry}]

models:
  # Required: the source of a volume that holds what `sdcp repo build` wrote, such as
  # {persistentVolumeClaim: {claimName: sdcp-models}}. Pods on several nodes read it.
  volume: {}

etcd:
  endpoints: []  # required: every member, as HOST:PORT
  tlsSecret: sdcp-etcd  # a client certificate: ca.crt, tls.crt and tls.key

# Level 3 of the cache. Without a location, it is on the node's disk and ends with the pod.
store:
  location: ""  # s3://BUCKET/PREFIX. Each cache adds its pod's name
  endpoint: ""  # for a store other than AWS
  credentialsSecret: ""  # its keys become the caches' variables, such as AWS_ACCESS_KEY_ID
  caSecret: ""  # ca.crt, for an endpoint under a private CA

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

# For every gateway: see docs/configuration.md. A pod's grace period follows drain_s.
settings:
  timing: {drain_s: 20}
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
    resources: {requests: {cpu: "2", memory: 7Gi}}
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
  operatorsFrom: []  # who may call the gateways, besides each other
  extraEgress: []  # rules for every pod

podMonitor:
  enabled: false  # needs the Prometheus Operator
  interval: 15s
  labels: {}  # those that your Prometheus selects by
