outputs: 10
net:
  _target_: skorch.NeuralNetClassifier
  _convert_: all  # skorch needs a plain list of callbacks
  module:
    _target_: torch.nn.Linear
    in_features: 64
    out_features: ${outputs}
  criterion:
    _target_: torch.nn.CrossEntropyLoss
  max_epochs: 1
  callbacks:
    - _target_: sanity_callbacks.skorch.SanityCallback
      ignore: [wrong-activation]
