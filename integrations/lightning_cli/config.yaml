seed_everything: 0
trainer:
  max_epochs: 1
  logger: false
  enable_checkpointing: false
  callbacks:
    - class_path: sanity_callbacks.lightning.SanityCallback
      init_args:
        fail_on: warning
        ignore: [wrong-activation]
