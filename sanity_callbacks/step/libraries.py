"""Advice and facts that are specific to one library, such as transformers."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from sanity_callbacks.introspect.containers import attributes
from sanity_callbacks.introspect.sites import Site

_WITH_NUM_CLASSES = {"widen-head": "give {head} {count} outputs, as building the model with `num_classes={count}` does"}
_RESIZE = "call `model.resize_token_embeddings(len(tokenizer))`"

# Where the loss or the head is inside a library, the user's edit is one of that library's options.
# By the package that made the call, then by the name of the edit.
LIBRARY_ADVICE: dict[str, dict[str, str]] = {
    "transformers": {
        "widen-head": "build the model with `num_labels={count}`",
        "widen-table": f"if tokens were added, {_RESIZE}",
        "shorten-sequences": "if these are positions, tokenize with `truncation=True, max_length={size}`",
        "use-class-loss": "make the labels int64, and leave `problem_type` unset: for float labels the model picks a "
        "multi-label or regression loss",
        "use-regression-loss": 'build the model with `num_labels=1, problem_type="regression"`',
        "use-multi-label-loss": 'make the labels floats, with `problem_type="multi_label_classification"`',
        "guard-empty-mean": "drop the rows that have no label left, for example after truncation",
        "zero-infinity": "build the model with `ctc_zero_infinity=True`",
        "non-reentrant-checkpoint": 'pass `gradient_checkpointing_kwargs={{"use_reentrant": False}}`',
        "two-outputs": "build the model with `num_labels=2`",
    },
    "timm": _WITH_NUM_CLASSES,
    "torchvision": _WITH_NUM_CLASSES,
    "segmentation_models_pytorch": {"widen-head": "build the model with `classes={count}`"},
}

# What the classes of a transformers model are, by the end of its name. The others are choices or positions.
CLASSES, TOKENS, CHARACTERS, FIXED = "classes", "tokens", "characters", "fixed"
_TASKS = {
    CLASSES: r"For\w*(Classification|Segmentation|ObjectDetection|XVector)\w*$",
    TOKENS: r"For\w*(LM|ConditionalGeneration|ToText|Seq2Seq)$|LMHeadModel$|MTModel$|EncoderDecoderModel$",
    CHARACTERS: r"ForCTC$",
    FIXED: r"For[A-Z]",
}
_WIDEN_HEAD = {TOKENS: _RESIZE, CHARACTERS: "build the model with `vocab_size=len(tokenizer)`", FIXED: ""}
_NEED_A_PROBLEM_TYPE = ("use-class-loss", "use-regression-loss", "use-multi-label-loss", "two-outputs")
_TOKEN_TYPES = "use this model's own tokenizer, or leave `token_type_ids` out of the batch"


def wording(edit: str, site: Site, modules: Collection[nn.Module], values: Mapping[str, Any]) -> str | None:
    """The library's words for an edit: None if it has none of its own, and empty if this model has no such option."""
    if not (models := _transformers_at(site, modules)):
        return LIBRARY_ADVICE.get(_package_at(site), {}).get(edit)
    configs = [vars(model.config) for model in models]
    if edit == "widen-head" and (task := task_at(site, modules)) in _WIDEN_HEAD:
        return _WIDEN_HEAD[task]
    if edit == "widen-table":
        tables = {key for config in configs for key, size in config.items() if _is_size_of(key, size, values["size"])}
        if tables <= {"type_vocab_size"}:
            return _TOKEN_TYPES if tables else ""
    if edit == "shorten-sequences":
        return LIBRARY_ADVICE["transformers"][edit].format(size=_usable_positions(modules, values["size"]))
    # A model that chooses its loss by the labels notes its choice here.
    if edit in _NEED_A_PROBLEM_TYPE and not any(config.get("problem_type") for config in configs):
        return ""
    return LIBRARY_ADVICE["transformers"].get(edit)


def task_at(site: Site | None, modules: Collection[nn.Module]) -> str | None:
    """The task of the transformers model that made this call, or with no site of the first model that has one."""
    names = [kind.__name__ for model in _transformers_at(site, modules) for kind in type(model).__mro__]
    return next((task for name in names for task, ending in _TASKS.items() if re.search(ending, name)), None)


def collator_for(rows: Sequence[Mapping[str, object]], way: str, modules: Collection[nn.Module]) -> str | None:
    """The name of the transformers collator that pads this field of a tokenizer's output, and the labels if needed."""
    ids, labels = ([row.get(f'["{key}"]') for row in rows] for key in ("input_ids", "labels"))
    if not all(ids) or way[2:-2] not in ("input_ids", "attention_mask", "token_type_ids", "labels"):
        return None
    if len(set(labels)) == 1:
        return "DataCollatorWithPadding"
    models, task = _transformers_at(None, modules), task_at(None, modules)
    is_one_for_each_token = labels == ids or len(set(ids)) == 1  # or the ids are padded already
    if any(vars(model.config).get("is_encoder_decoder") for model in models) or (task == TOKENS and labels == ids):
        return "DataCollatorForSeq2Seq"
    is_tagger = any("ForTokenClassification" in type(model).__name__ for model in models)
    are_tags = is_one_for_each_token if is_tagger else task is None and labels == ids
    return "DataCollatorForTokenClassification" if are_tags else None


def _usable_positions(modules: Collection[nn.Module], rows: int) -> int:
    """The longest sequence that a table of positions takes. RoBERTa and its kin start after the row for padding."""
    for module in modules:
        table = dict(nn.Module.named_children(module)).get("position_embeddings")
        if isinstance(table, nn.Embedding) and table.num_embeddings == rows and table.padding_idx is not None:
            return rows - table.padding_idx - 1
    return rows


def _is_size_of(key: str, value: Any, size: int) -> bool:
    return key.endswith("vocab_size") and value == size


def _package_at(site: Site) -> str:
    return site.library_frame.module.partition(".")[0] if site.library_frame else ""


def _transformers_at(site: Site | None, modules: Collection[nn.Module]) -> list[Any]:
    """The transformers models around the calling layer, outermost first. An adapter library may stand in between."""
    if site and not site.is_in_a_library:
        return []
    configured = (module for module in modules if "config" in vars(module))
    models = [model for model in configured if type(model.config).__module__.startswith("transformers")]
    around = [model for model in models if site and any(layer is site.layer for layer in nn.Module.modules(model))]
    return around or (models if site is None or _package_at(site) == "transformers" else [])


# Their datasets, collate functions and layers treat every row alike: none fixes or drops one for its values.
PASS_VALUES_ON = frozenset({
    "builtins", "numpy", "torch", "torchvision", "skorch", "datasets", "transformers", "accelerate",
})  # fmt: skip


def label_names(modules: Iterable[nn.Module], classes: int) -> dict[int, str]:
    """The names in a model's `config.id2label`, if it has one for each class. `LABEL_0` and the like are no names."""
    for module in modules:
        names = attributes(vars(module).get("config")).get("id2label")
        if type(names) is dict and len(names) == classes:
            given = ((label, name) for label, name in names.items() if type(label) is int and type(name) is str)
            return {label: name for label, name in given if name != f"LABEL_{label}"}
    return {}
