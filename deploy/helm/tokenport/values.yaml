image:
  # Build and push your own, from deploy/Dockerfile.
  repository: tokenport
  # Default: the chart's appVersion, with "-engines" after it if a replica runs in the gateway's pod.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The gateway's config file, less its keys. With no models, it serves SmolLM2 on transformers.
config:
  models: {}
  # The delay gives the Service time to stop sending requests to a pod that is stopping.
  shutdown: {delay: 5, grace: 120}

# Each secret is either `value`, which goes into the chart's own Secret, or `secretKeyRef`.
apiKeys: []
#  - name: team-a
#    secretKeyRef: {name: team-keys, key: team-a}
#    models: [smol]
#    requests_per_minute: 600
adminKey: {}
# The URL of Redis or Valkey, through which the pods share limits, sessions, weight versions and
# adapters. Its other settings go under config.shared_limits.
sharedLimitsUrl: {}
# A volume for state_dir, such as {persistentVolumeClaim: {claimName: state}}. Weight versions and
# adapters are then kept there. With several pods, it must be ReadWriteMany and have file locks.
stateVolume: {}
# A second port, on which no route needs a key. A NetworkPolicy lets only these peers reach it.
trainerPort: {enabled: false, port: 8001, from: []}

# Engine workloads by name. Each becomes a replica of its model, which discovery keeps current.
engines: {}
#  gpu:
#    kind: vllm                # or llamacpp
#    model: smol               # one of config.models
#    replica: {max_concurrency: 256, tags: [fast]}
#    ...                       # and any key of engineDefaults

engineDefaults:
  vllm: &engine
    image: vllm/vllm-openai:v0.32.0
    # A hub repository or a mounted path. Default: the model's. llamacpp needs one with GGUF files.
    source: ""
    replicaCount: 1
    gpus: 1
    args: []
    env: []
    resources: {}
    # How long a stopping pod keeps running, so that its streams end where they are.
    drainSeconds: 60
    loadSeconds: 1800
    strategy: {}
    cacheVolume: {}
    volumes: []
    volumeMounts: []
    nodeSelector: {}
    tolerations: []
    affinity: {}
    # Each key here replaces that of the block for all pods, below.
    podSecurityContext: {}
    # vLLM compiles kernels as it starts, and does not promise to write only to its home.
    securityContext: {readOnlyRootFilesystem: false}
  llamacpp:
    <<: *engine
    # Default: ghcr.io/ggml-org/llama.cpp:server-b9445, or with gpus its server-cuda-b9445.
    # Images are built once a day, so most build numbers have none.
    image: ""
    gpus: 0
    securityContext: {}

# The engines take no key, so only the gateway may reach them, and these peers.
networkPolicy: {enabled: true, alsoFrom: []}

replicaCount: 2
# Gateway processes in each pod, one for each core. More than one takes remote engines only.
workers: 1
autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, targetCPUUtilization: 60}
podDisruptionBudget: {enabled: true, maxUnavailable: 1}
service: {type: ClusterIP, port: 8000, annotations: {}}

# Each worker uses one core at most. Local engines need far more than this.
resources:
  requests: {cpu: 500m, memory: 512Mi}
env: []
# Where downloads go, such as {persistentVolumeClaim: {claimName: models}}. Default: an emptyDir.
cacheVolume: {}
volumes: []
volumeMounts: []
podAnnotations: {}
serviceAccountName: ""
nodeSelector: {}
tolerations: []
# Default: gateway pods prefer different nodes.
affinity: {}

# For all pods. These meet the "restricted" Pod Security Standard.
# While runAsUser is 65532, vLLM runs as its image's own user instead: 2000, in group 0.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# These two need the Prometheus Operator.
serviceMonitor: {enabled: false, interval: 15s, labels: {}}
prometheusRule: {enabled: false, labels: {}}
# A ConfigMap for Grafana's sidecar.
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}
