# For Ray Serve: `serve deploy examples/serve.yaml`. docs/deploying.md explains it.
http_options:
  host: 0.0.0.0
  port: 8000
  keep_alive_timeout_s: 75
applications:
  - name: jaxserve
    import_path: jaxserve.deploy:application
    args:  # The flags of `jaxserve serve`.
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      tensor-parallel-size: 1
      max-num-seqs: 256
    deployments:
      - name: Engine
        num_replicas: auto
        ray_actor_options: {num_cpus: 0, num_gpus: 1}  # As many as tensor-parallel-size.
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 192  # Below max-num-seqs, so that none waits for a new replica.
          upscale_delay_s: 30
          downscale_delay_s: 600
      - name: Ingress
        num_replicas: 1
