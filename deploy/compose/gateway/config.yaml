models:
  smol:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    replicas:
      - {name: cpu, engine: transformers}
      - {name: gpu, engine: vllm, url: "http://vllm:8000", discover: dns, weight: 20}
api_keys:
  - {name: default, key: "${TOKENPORT_API_KEY}"}
admin_key: "${TOKENPORT_ADMIN_KEY}"
