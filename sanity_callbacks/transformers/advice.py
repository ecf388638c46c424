"""The wording of each named fix for a user of the Trainer. Fixes inside its models are in step/libraries.py."""

from typing import Any

_ADVICE = {
    "drop-last": "pass `dataloader_drop_last=True` in the `TrainingArguments`",
    "own-collation": "pass a `data_collator` of your own",
    "use-collator": "pass a `data_collator` that pads, such as `{collator}(tokenizer)`",
    "frame-to-dataset": "give the Trainer `datasets.Dataset.from_pandas(frame)`",
    "allow-unused": "pass `ddp_find_unused_parameters=True` in the `TrainingArguments`",
    "use-run-device": "use `self.device`, and leave the model and the batch to the Trainer",
    "return-loss": "return the loss from `compute_loss`",
    "loss-from-forward": 'return the loss from `forward`, first in a tuple or under "loss" in a dict',
    "move-model": "let the Trainer move the model and the batch",
    "tame-updates": "lower `learning_rate` or raise `warmup_steps`, and keep `max_grad_norm` above 0",
    "smaller-batch": "lower `per_device_train_batch_size`, and raise `gradient_accumulation_steps` to match",
    "smaller-evaluation-batch": "lower `per_device_eval_batch_size`",
    "lighter-optimizer": 'pass `optim="adafactor"` or an 8-bit optimizer in the `TrainingArguments`',
    "truncate-rows": "truncate the longest rows, as with `tokenizer(..., truncation=True, max_length=...)`",
    "move-batch": "return tensors, or dicts or lists of them, from the collator: the Trainer moves nothing else",
}
_IF_COLUMNS_ARE_DROPPED = {
    "name-labels": "{naming}; the Trainer drops each column that the model has no argument for, unless "
    "`remove_unused_columns=False`, and looks for labels under `label_names`",
    "keep-transformed-column": "if a transform reads a column that the model has no argument for, pass "
    "`remove_unused_columns=False`",
    "drop-column": "leave it out of what the collator returns",
    "keep-column": "name the columns after the model's arguments, or pass `remove_unused_columns=False`",
}
_IF_COLUMNS_ARE_KEPT = {
    "drop-column": "remove that column, or pass `remove_unused_columns=True`",
    "keep-column": "name the columns after the model's arguments",
}
_HIDDEN_NAN = "the Trainer filters NaN out of its log, so it shows a loss of 0.0 for this; only `grad_norm` shows NaN"


def advice_for(trainer: Any) -> dict[str, str]:
    """The fixes, worded so that none suggests a setting that this Trainer has already."""
    arguments = trainer.args
    advice = _ADVICE | (_IF_COLUMNS_ARE_DROPPED if arguments.remove_unused_columns else _IF_COLUMNS_ARE_KEPT)
    savings = ["`gradient_checkpointing=True`"] * (not arguments.gradient_checkpointing)
    savings += ["`bf16=True`"] * (not (arguments.bf16 or arguments.fp16))
    advice["checkpoint-activations"] = f"pass {' or '.join(savings)} in the `TrainingArguments`" if savings else ""
    reducing = "pass `preprocess_logits_for_metrics` to the Trainer, and return from it"
    if getattr(trainer, "preprocess_logits_for_metrics", None):
        reducing = "return from `preprocess_logits_for_metrics`"
    moving = "; or set `eval_accumulation_steps` to gather on the host" * (not arguments.eval_accumulation_steps)
    advice["release-all_preds"] = f"{reducing} only what the metric needs, such as the argmax of the logits{moving}"
    return advice | ({"hidden-nan": _HIDDEN_NAN} if arguments.logging_nan_inf_filter else {})
