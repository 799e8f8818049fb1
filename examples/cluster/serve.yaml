# serve run examples/cluster/serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: spanwise
    import_path: spanwise.ray:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      num_replicas: 2
      num_cpus: 1
      enable_prompt_tokens_details: true
