"""The named edits, as a user of skorch makes them."""

ADVICE = {
    "move-model": 'let skorch move the module and the batch: pass `device="{device}"` to the net',
    "move-batch": "skorch moves only what it passes to `forward`; elsewhere, move it yourself: `.to(self.device)`",
    "cast-input": "fit on `X.astype(np.{dtype})`",
    "cast-target": "fit on `y.astype(np.{dtype})`",
    "frame-to-array": "fit on `X.to_numpy(np.float32)`",
    "encode-text": "encode any text columns, then fit on `X.astype(np.float32)`",
    "subtract-one": "fit on `y - 1`",
    "ignore-label": "pass `criterion__ignore_index={value}` to the net",
    "pick-scores": "return the scores alone from `forward`, or pick them out in `get_loss`",
    "target-indices": "fit on the indices: `y.argmax({dim})`",
    "squeeze-target": "fit on `y.squeeze({dim})`",
    "reshape-target": "fit on `{array}.reshape({shape})`",
    "pass-labels": "pass the labels: `net.fit(X, y)`",
    "give-probabilities": "pass `criterion=nn.CrossEntropyLoss` to the net, "
    "or end the module with `nn.Softmax(dim=-1)`",
    "log-is-taken": "`NeuralNetClassifier` takes the log of the module's output before `NLLLoss`, which gives NaN here",
    "one-output": "give the head 1 output, or use `NeuralNetClassifier`",
    "split-plainly": "split without stratifying: `train_split=ValidSplit(5, stratified=False)`",
    "drop-last": "pass `iterator_train__drop_last=True` to the net",
    "give-pairs": "return `(X, y)` from the dataset; several inputs go into `X` as a dict, whose keys `forward` takes",
    "use-run-device": "use the input's `x.device`, and leave the model and the batch to skorch",
    "reduce-loss": 'pass `criterion__reduction="mean"` to the net, or return `loss.mean()` from `get_loss`',
    "return-loss": "return the loss from the criterion, and from any `get_loss` of your own",
    "own-collation": "pass `iterator_train__collate_fn=` and `iterator_valid__collate_fn=` to the net",
    "use-regressor": "use `NeuralNetRegressor`",
}
PREDICTION_ADVICE = {edit: wording.replace("fit on", "predict on") for edit, wording in ADVICE.items()}
