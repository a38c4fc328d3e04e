# A cluster on one machine, with Prometheus and Grafana. `make compose-up` first runs ./prepare,
# which puts the models, certificates and keys in ./state. See docs/containers.md.
name: sdcp

x-restricted: &restricted
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: ["/tmp:exec,mode=1777"]  # compiled kernels are loaded from here

x-owner: &owner
  <<: *restricted
  user: ${RUN_AS:?run deploy/compose/prepare first}

x-settings: &settings
  SDCP_LISTEN: 0.0.0.0:9443
  SDCP_METRICS: 0.0.0.0:9090
  SDCP_ROUTERS: '["https://router:9443"]'
  SDCP_CACHES: '["https://cache:9443"]'
  SDCP_TLS: '{"ca": "/own/gateways/ca.pem", "cert": "/own/gateways/cert.pem", "key": "/own/gateways/key.pem"}'

x-etcd: &etcd
  SDCP_ETCD__ENDPOINTS: '["etcd:2379"]'
  SDCP_ETCD__TLS: '{"ca": "/own/etcd/ca.pem", "cert": "/own/etcd/cert.pem", "key": "/own/etcd/key.pem"}'

x-triton-client: &triton-client
  SDCP_TRITON__TLS: '{"ca": "/own/triton/ca.pem", "cert": "/own/triton/cert.pem", "key": "/own/triton/key.pem"}'

# A model's part of the machine, which its target and its drafter size their KV pools from.
x-allotment: &allotment
  MODEL_MEMORY_MB: ${MODEL_MEMORY_MB:-}

x-gateway: &gateway
  <<: *owner
  build: {context: ../.., dockerfile: deploy/gateway/Dockerfile}
  stop_grace_period: 35s  # more than timing.drain_s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9090/ready')"]
    interval: 10s
    start_period: 60s

# Triton has a network namespace of its own, since a restart of either would break a shared one.
x-triton: &triton
  <<: *owner
  build: {context: ../.., dockerfile: deploy/triton/Dockerfile}
  init: true
  shm_size: 1gb
  healthcheck:
    # Docker never restarts an unhealthy container, so this stops one that loaded and then failed.
    test: [CMD-SHELL, 'probe-model "$$MODEL" || { [ $$? = 7 ] || kill 1; exit 1; }']
    interval: 10s
    timeout: 65s
    start_period: 15m

services:
  etcd:
    <<: *owner
    image: gcr.io/etcd-development/etcd:v3.6.7
    command:
      - /usr/local/bin/etcd
      - --data-dir=/data/etcd
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --client-cert-auth
      - --trusted-ca-file=/own/etcd/ca.pem
      - --cert-file=/own/etcd/cert.pem
      - --key-file=/own/etcd/key.pem
    volumes: ["./state/own/etcd:/own:ro", "./state/data/etcd:/data"]
    healthcheck:
      test: [CMD, /usr/local/bin/etcdctl, "--endpoints=https://etcd:2379", --cacert=/own/etcd/ca.pem,
             --cert=/own/etcd/cert.pem, --key=/own/etcd/key.pem, endpoint, health]
      interval: 5s
      start_period: 30s

  triton-target:
    <<: *triton
    command: [serve-model, target, --grpc-address=0.0.0.0, --grpc-use-ssl-mutual=true,
              --grpc-root-cert=/own/triton/ca.pem, --grpc-server-cert=/own/triton/cert.pem,
              --grpc-server-key=/own/triton/key.pem]
    environment: {MODEL: target, NVIDIA_VISIBLE_DEVICES: void, <<: *allotment}
    volumes: ["./state/own/triton-target:/own:ro", "./state/models:/models:ro"]

  triton-draft:
    <<: *triton
    command: [serve-model, draft, --grpc-address=0.0.0.0, --grpc-use-ssl-mutual=true,
              --grpc-root-cert=/own/triton/ca.pem, --grpc-server-cert=/own/triton/cert.pem,
              --grpc-server-key=/own/triton/key.pem]
    environment: {MODEL: draft, NVIDIA_VISIBLE_DEVICES: void, <<: *allotment}
    volumes: ["./state/own/triton-draft:/own:ro", "./state/models:/models:ro"]

  # Compose stops a service before those that it depends on, so each drains while they still answer.
  router:
    <<: *gateway
    command: [serve, router, --uri, "https://router:9443"]
    environment: {<<: [*settings, *etcd]}
    volumes: ["./state/own/router:/own:ro"]
    depends_on: {etcd: {condition: service_healthy}}

  cache:
    <<: *gateway
    command: [serve, cache, --uri, "https://cache:9443"]
    environment: {<<: *settings, SDCP_STORE__LOCATION: /data}  # KV pages, and stored answers
    volumes: ["./state/own/cache:/own:ro", "./state/data/cache:/data"]

  verifier:
    <<: *gateway
    command: [serve, verifier, --uri, "https://verifier:9443", --triton, "triton-target:8001"]
    environment: {<<: [*settings, *etcd, *triton-client]}
    volumes: ["./state/own/verifier:/own:ro"]
    depends_on:
      triton-target: {condition: service_healthy}
      router: {condition: service_started}
      cache: {condition: service_started}

  drafter:
    <<: *gateway
    command: [serve, drafter, --uri, "https://drafter:9443", --triton, "triton-draft:8001"]
    environment: {<<: [*settings, *triton-client]}
    volumes: ["./state/own/drafter:/own:ro"]
    depends_on:
      triton-draft: {condition: service_healthy}
      router: {condition: service_started}
      cache: {condition: service_started}

  frontend:
    <<: *gateway
    stop_grace_period: 630s  # timing.finish_s, and time to suspend what is left
    command: [serve, frontend, --config, /own/sdcp.toml, --listen, "0.0.0.0:8080", --api-keys, /keys/keys.txt]
    environment: {<<: *settings, SDCP_API__MODEL: /models/target/1/tokenizer}
    volumes:
      - ./state/own/frontend:/own:ro
      - ./state/models:/models:ro
      - ${KEYS_MOUNT:-./state/keys.txt:/keys/keys.txt}:ro  # A state folder may have only keys.txt.
    ports: ["${API_ADDRESS:-127.0.0.1:8080}:8080"]
    depends_on:
      verifier: {condition: service_healthy}
      drafter: {condition: service_started}

  prometheus:
    <<: *restricted
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *restricted
    image: grafana/grafana:12.3.1
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/compose/prepare first}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana:/var/lib/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  grafana:
