"""Reasons why a later batch that breaks a requirement may do no harm. Each can only lower a finding to a remark."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sanity_callbacks.authors import is_users
from sanity_callbacks.contract.requirements import Need, Requirement
from sanity_callbacks.contract.routes import Term
from sanity_callbacks.introspect import source
from sanity_callbacks.introspect.guesses import mentions_nan, tests_a_size
from sanity_callbacks.introspect.hook_internals import has_gradient_hook, step_hooks
from sanity_callbacks.introspect.sites import frames_of_step
from sanity_callbacks.observe.observer import Observer
from sanity_callbacks.observe.origins import OUTSIDE, PARAMETER, SAME_VALUES, Origin, Origins, ancestry
from sanity_callbacks.ops.cuts import may_drop_values, parts_of
from sanity_callbacks.ops.heads import head_of, head_width
from sanity_callbacks.step.adapter import LoaderInfo
from sanity_callbacks.step.view import Step


def objection(step: Step, info: LoaderInfo, term: Term) -> str | None:
    """A guess at why a later batch that breaks this term may do no harm."""
    (requirement, route), record = term, step.record
    if why := info.objection or requirement.doubt:
        return why
    if requirement.need is Need.ROWS and info.may_be_left_unfinished:
        return "the loop may end before that batch"
    if route.crops and record.uses.has_read_batch_numbers:
        return f"the step may slice `{route.field.name}` by a number from the batch"
    if info.stage != step.stage and not requirement.is_target:
        for kind, module in {type(module): module for module in step.modules}.items():
            if is_users(kind) and source.branches_on_training(module):
                return f"`{kind.__name__}` may treat it differently in evaluation"
    if requirement.need is Need.FINITE and not requirement.is_enforced and info.stage == "train":
        guard = f"`{info.gradient_hook}`" if info.gradient_hook else None
        guard = guard or _nan_guard(record.observer, step.info.optimizers)
        if guard or record.uses.gradients_asked_for:
            return f"{guard or 'a hook on a gradient'} may keep it from the weights"
    return _changing_limit(record.observer, requirement, record.results)


def _changing_limit(observer: Observer, requirement: Requirement, results: list[Origin]) -> str | None:
    """Why the call may allow more in a later batch. `results` are the step's losses."""
    if requirement.need is Need.CLASSES and (why := _changing_classes(observer.origins, requirement)):
        return why
    if requirement.need is not Need.CLASSES and not _is_fixed_table(observer, requirement):
        return "the table may be rebuilt for each batch"
    for code in requirement.size_readers:
        if tests_a_size(code, only_rows=requirement.need is Need.ROWS):
            return f"`{code.co_qualname}` may test the batch's size"
    wider = _larger_unused_layer(observer, requirement, results)
    return wider and f"its row may go to `{wider}`, which this batch did not use"


def _is_fixed_table(observer: Observer, requirement: Requirement) -> bool:
    """Whether the table's length is fixed: it is an embedding's, or that of a tensor which the model holds."""
    table = requirement.table
    if table is None or hasattr(requirement.site.layer, "num_embeddings"):
        return True
    for origin in ancestry([table], lambda origin: not may_drop_values(origin)):
        is_held = origin.op is PARAMETER or (origin.op is OUTSIDE and id(origin.tensor()) in observer.names.holders)
        if is_held and (origin is table.maker(SAME_VALUES) or origin.shape[:1] == table.shape[:1]):
            return True
    return False


def _changing_classes(origins: Origins, requirement: Requirement) -> str | None:
    """Why a later batch may have more classes: a pointer network scores positions, and a sliced head may grow."""
    classes, scores = requirement.size, requirement.table
    if scores and (head := head_of(scores)):
        after_head = ancestry([scores], lambda origin: origin is not head)
        slices = [origin for origin in after_head if origin.op.name == "getitem"]
        if head_width(head) == classes and not any(map(_picks_one_output, slices)):
            return None
        if any(classes in origin.shape and classes not in origin.parents[0].shape for origin in slices):
            return "the step slices the scores, so their width may differ in other batches"
    lengths = {size + spare for field in origins.fields for size in field.origin.shape[1:] for spare in (0, 1)}
    is_a_weights_size = any(classes in parameter.shape[:1] for parameter in origins.parameters)
    if classes in lengths and not (is_a_weights_size and scores is None):
        return "the number of classes may follow the batch's shape"
    return None


def _picks_one_output(sliced: Origin) -> bool:
    parts = parts_of(sliced)
    return isinstance(parts[-1], int) and (... in parts or len(parts) == len(sliced.parents[0].shape))


def _larger_unused_layer(observer: Observer, requirement: Requirement, results: list[Origin]) -> str | None:
    """The name of a larger head or table that `results` do not depend on."""
    head = head_of(requirement.table) if requirement.need is Need.CLASSES else None
    layer = head.site.layer if head else requirement.site.layer if requirement.need is Need.IDS else None
    weight = _own_weight(layer)
    if weight is None:
        return None
    used = set(ancestry([*results, requirement.tensor]))
    depth = str(observer.names.layer(layer)).count(".")
    for name, other_layer in observer.names.registered_modules():
        other = _own_weight(other_layer)
        if other is None or observer.origins.find(other) in used or name.count(".") != depth:
            continue
        is_alike = other.shape[1:] == weight.shape[1:] and (head is not None or type(other_layer) is type(layer))
        if is_alike and len(other) > requirement.size:
            return name
    return None


def _own_weight(layer: nn.Module | None) -> Tensor | None:
    weight = None if layer is None else dict(layer.named_parameters(recurse=False)).get("weight")
    return None if weight is None or is_lazy(weight) or not weight.ndim else weight


def _nan_guard(observer: Observer, optimizers: Iterable[Any]) -> str | None:
    """What may keep a NaN or inf gradient from the weights. It reads the stack, so call it within the step."""
    for frame in frames_of_step(sys._getframe(), observer.outer_frames):
        if mentions_nan(frame):
            return f"`{frame.f_code.co_qualname}`"
    for optimizer in optimizers:
        if is_users(type(optimizer)) or any(map(is_users, step_hooks(optimizer))):
            return f"your code in `{type(optimizer).__name__}.step`"
    weights = (origin.tensor() for origin in observer.origins.parameters)
    return "a hook on a gradient" if any(w is not None and has_gradient_hook(w) for w in weights) else None
