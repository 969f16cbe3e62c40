# As a user of the first release may have stored it. Never edit it; a new format gets a new file.
models:
  smol:
    source: org/smol
    revision: v1
    tokenizer: org/tokenizer
    chat_template: chatml-tools
    defaults: {temperature: 0.7, top_p: 0.9, stop: [END], logprobs_mode: temperature}
    use_generation_config: true
    context_length: 2048
    eos_token_ids: [2]
    allow_control_tokens: true
    tool_parser: hermes
    reasoning_parser: qwen3
    processor_options: {do_image_splitting: false}
    loras: {poet: /adapters/poet}
    logits_processors: {favour: "my_rules:Favour"}
    replicas:
      - {name: cpu, engine: transformers, options: {dtype: float32, threads: 2}, tags: [exact]}
      - {name: gguf, source: /models/smol.gguf, loras: {poet: /adapters/poet.gguf}, options: {n_gpu_layers: 0}}
      - {name: edge, engine: llamacpp, url: "http://127.0.0.1:8101", approximate: [frequency_penalty]}
      - name: gpu
        engine: vllm
        url: https://vllm.example.com/v1
        model: theirs
        api_key: sk-engine
        tls: {ca: /tls/ca.pem, cert: /tls/cert.pem, key: /tls/key.pem}
        options: {max_logprobs: 50, mix_loras: true}
        weight: 20
        max_concurrency: 256
        discover: dns
      - {name: own, engine: vllm, options: {command: /opt/vllm/bin/python, tensor_parallel_size: 2}}
      - {name: trt, engine: triton, url: "grpc://127.0.0.1:8001", options: {version: 2, load: true}}
  mini: {source: org/mini, task: embed, pooling: mean, normalize: false, accept_token_ids: true}
limits: {max_sequences: 64, max_top_logprobs: 100, first_token_timeout: 30, max_stream_delay: 0}
unknown_fields: ignore
api_keys:
  - {name: a, key: sk-a, models: [smol], requests_per_minute: 600, tokens_per_minute: 9000, max_concurrency: 4}
admin_key: sk-admin
shared_limits: {url: "redis://127.0.0.1:6379/0", prefix: ours, when_down: refuse}
cors_origins: ["https://app.example.com"]
image_hosts: [images.example.com]
shutdown: {delay: 5, grace: 60}
