"""What is known of particular libraries."""

_WITH_NUM_CLASSES = {"widen-head": "build the model with `num_classes={count}`"}

# Where the loss or the head is inside a library, the user's edit is one of that library's options.
# By the package that made the call, then by the name of the edit.
LIBRARY_ADVICE: dict[str, dict[str, str]] = {
    "transformers": {
        "widen-head": "build the model with `num_labels={count}`",
        "widen-vocabulary": "call `model.resize_token_embeddings(len(tokenizer))`",
        "widen-table": "if tokens were added, call `model.resize_token_embeddings(len(tokenizer))`",
        "shorten-sequences": "if these are positions, tokenize with `truncation=True, max_length={size}`",
        "ignore-label": "replace it with -100, which the model's loss ignores",
        "use-class-loss": "make the labels int64: for float labels the model picks a multi-label or regression loss",
        "use-regression-loss": 'build the model with `num_labels=1, problem_type="regression"`',
        "use-multi-label-loss": 'make the labels floats, with `problem_type="multi_label_classification"`',
        "guard-empty-mean": "drop the rows that have no label left, for example after truncation",
        "non-reentrant-checkpoint": 'pass `gradient_checkpointing_kwargs={{"use_reentrant": False}}`',
        "two-outputs": "build the model with `num_labels=2`",
    },
    "timm": _WITH_NUM_CLASSES,
    "torchvision": _WITH_NUM_CLASSES,
    "segmentation_models_pytorch": {"widen-head": "build the model with `classes={count}`"},
}

# Their datasets, collate functions and layers treat every row alike: none mends or drops one for its values.
PASS_VALUES_ON = frozenset({
    "builtins", "numpy", "torch", "torchvision", "skorch", "datasets", "transformers", "accelerate",
})  # fmt: skip
