# One model on two vLLM pods and a llama.cpp pod, with keys, shared limits and monitoring.
image: {repository: registry.example.com/tokenport}

config:
  models:
    smol:
      source: HuggingFaceTB/SmolLM2-135M-Instruct
      context_length: 2048

engines:
  gpu:
    kind: vllm
    model: smol
    replicaCount: 2
    args: ["--max-num-seqs", "256"]
    replica: {max_concurrency: 256, weight: 20}
  cpu:
    kind: llamacpp
    model: smol
    source: /models/smol-f32.gguf
    args: ["--ctx-size", "8192", "--parallel", "4"]
    volumes: [{name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}]
    volumeMounts: [{name: models, mountPath: /models}]

apiKeys:
  - name: team-a
    secretKeyRef: {name: gateway-secrets, key: team-a}
    tokens_per_minute: 2000000
adminKey:
  secretKeyRef: {name: gateway-secrets, key: admin}
sharedLimitsUrl:
  value: redis://valkey:6379

autoscaling: {enabled: true}
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
