model:
  _target_: digits_model.Classifier
  outputs: 10
trainer:
  _target_: lightning.Trainer
  _convert_: all
  max_epochs: 1
  logger: false
  enable_checkpointing: false
  callbacks:
    - _target_: sanity_callbacks.lightning.SanityCallback
      ignore: [wrong-activation]
