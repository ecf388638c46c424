"""The wording of each named fix for a user of skorch."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

_ADVICE = {
    "move-model": 'let skorch move the module and the batch: pass `device="{device}"` to the net',
    "move-batch": "skorch moves only what it passes to `forward`; elsewhere, move it yourself: `.to(self.device)`",
    "cast-input": "fit on `X.astype(np.{dtype})`",
    "cast-target": "fit on `y.astype(np.{dtype})`",
    "frame-to-array": "fit on `X.to_numpy(np.float32)`",
    "to-numbers": "fit on `X.astype(np.float32)`",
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
    "tame-updates": "lower `lr`, scale `X` and `y`, or add the callback `GradientNormClipping(1.0)`",
    "smaller-batch": "lower `batch_size`",
    "smaller-evaluation-batch": "lower `iterator_valid__batch_size`",
    "release-y_preds_": "pass `use_caching=False` to each scoring callback, "
    "as in `callbacks__valid_acc__use_caching=False`",
    "release-gathered": "go through `net.forward_iter(X)` a batch at a time, in place of `net.forward(X)`",
    "use-regressor": "use `NeuralNetRegressor`",
}
_ON_THE_LABELS = ("cast-target", "subtract-one", "target-indices", "squeeze-target", "reshape-target")


def advice_for(features: Any, labels: Any, verb: str = "fit") -> dict[str, str]:
    """The fixes, worded for these `X` and `y`. Those for an array that the net was not given keep the rules' words."""
    advice = {edit: wording.replace("fit on", f"{verb} on") for edit, wording in _ADVICE.items()}
    for name, given, edit in (("X", features, "cast-input"), ("y", labels, "cast-target")):
        if isinstance(given, Tensor):
            advice[edit] = f"{verb} on `{name}.to(torch.{{dtype}})`"
        elif isinstance(given, Mapping):
            advice[edit] = f"cast that entry of `{name}` to {{dtype}}"
        elif isinstance(given, list | tuple):
            advice[edit] = f"{verb} on `np.asarray({name}, np.{{dtype}})`" if name == "y" else "cast `X` to {dtype}"
        elif not hasattr(type(given), "astype"):
            del advice[edit]
    if isinstance(labels, list | tuple) or hasattr(labels, "columns") or hasattr(labels, "cat"):  # or categories
        on_the_labels = advice.keys() & _ON_THE_LABELS
        advice |= {edit: re.sub(r"`(y|{array})", "`np.asarray(y)", advice[edit]) for edit in on_the_labels}
    is_in_the_dataset = labels is None or isinstance(features, Dataset)
    return {edit: wording for edit, wording in advice.items() if not (is_in_the_dataset and edit in _ON_THE_LABELS)}
