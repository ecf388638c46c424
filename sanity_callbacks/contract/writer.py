"""Writes the contract: records what each call of a step requires of the batch."""

import re
from typing import Any

from sanity_callbacks.authors import Author, author_of, is_users, package_of
from sanity_callbacks.contract.positions import JOINS, PositionTables
from sanity_callbacks.contract.requirements import FINITE, Interval, Need, Requirement
from sanity_callbacks.contract.view import Contract
from sanity_callbacks.introspect.guesses import may_be_caught
from sanity_callbacks.introspect.sites import frames_of_step
from sanity_callbacks.introspect.source import words_of
from sanity_callbacks.observe.calls import Call
from sanity_callbacks.observe.ops import EMBEDDINGS, Op
from sanity_callbacks.observe.origins import Field, Origin, Origins
from sanity_callbacks.ops import lookups
from sanity_callbacks.ops.lookups import Lookup
from sanity_callbacks.ops.losses import BINARY_LOSSES, CLASS_LOSSES, LOSSES, Loss, loss_of
from sanity_callbacks.step.followers import Follower
from sanity_callbacks.step.view import Step

MAY_BE_CAUGHT = "the step catches the call's errors, or may"
_CONSTRAINING = lookups.INDEXING | JOINS | {"batch_norm"}

_MOST_OF_A_NEED = 2048  # so that a loop of any length takes bounded memory
_NEARLY_PROBABILITIES = Interval(-0.02, 1.02)  # a resize may overshoot, which does a loss on logits no harm
_TOLERATED: dict[str, Any] = {"is_fatal": False, "is_enforced": False}
_LABEL_WORD = re.compile(r"(label|target|tag)s?|class(es)?|y")
_BLANKS = frozenset({"zeros", "zeros_like", "new_zeros", "full", "full_like", "new_full", "empty_like", "zero", "fill"})


class ContractWriter(Follower):
    """Fills in the `Contract` of each audited step."""

    def step_opened(self, step: Step) -> None:
        self._observer, self._origins, self._uses = step.record.observer, step.origins, step.record.uses
        self._contract, self._positions = step.state(Contract), PositionTables(step.origins)

    def wants(self, op: Op) -> bool:
        return op.name in LOSSES or (self._origins.is_complete and op.name in _CONSTRAINING)

    def after(self, call: Call) -> None:
        if loss := loss_of(self._origins, call):
            self._note_loss(loss)
        elif call.sources and not call.op.is_slice:
            self._note_call(call)

    def _note_loss(self, loss: Loss) -> None:
        call, target = loss.call, loss.wanted
        if loss.name in CLASS_LOSSES and not loss.takes_probabilities and loss.classes:
            allowed = Interval(0, loss.classes - 1, loss.ignore_index, is_whole=True)
            ignores = loss.ignore_index is not None
            self._require(call, Need.CLASSES, target, allowed, loss.scores, is_target=True, takes_ignore_index=ignores)
        elif loss.name in BINARY_LOSSES and self._origins.field_of(target):
            if loss.name == "binary_cross_entropy":
                self._require(call, Need.PROBABILITIES, target, Interval(0, 1), is_target=True)
                self._require(call, Need.FINITE, target, FINITE, is_target=True)
            elif loss.reduction != "none" and call.get("weight") is None:  # either may mask entries out
                self._require(call, Need.PROBABILITIES, target, _NEARLY_PROBABILITIES, is_target=True, **_TOLERATED)

    def _note_call(self, call: Call) -> None:
        if call.name in JOINS:
            self._note_join(call)
        elif call.name == "batch_norm":
            self._note_batch_norm(call)
        elif call.name in lookups.INDEXING and any(not source.from_model for source in call.sources):
            for lookup in lookups.of_call(call):
                if lookup.is_bounded:
                    self._note_lookup(call, lookup)

    def _note_lookup(self, call: Call, lookup: Lookup) -> None:
        origins = self._origins
        ids = origins.find(lookup.ids)
        if ids is None:  # a list of numbers
            return
        if not ids.fields:
            self._positions.note_lookup(call, lookup)
        if not origins.field_of(ids):
            return
        allowed = Interval(lookup.least, lookup.size - 1, is_whole=True)
        picks_class = call.name == "one_hot" or lookup.dim > 0
        if picks_class and holds_labels(self._origins, self._contract, call, lookup):
            self._require(call, Need.CLASSES, ids, allowed, lookups.scores(origins, lookup), is_target=True)
        elif lookup.indexed is not None and not (table := origins.of(lookup.indexed)).fields:
            self._require(call, Need.IDS, ids, allowed, table)

    def _note_join(self, call: Call) -> None:
        if (sequences := self._positions.joined_by(call)) is None:
            return
        positions = sequences.positions
        allowed = Interval(0, positions.most)
        if needed := self._require(call, Need.LENGTH, sequences.tensor, allowed, positions.table, dim=sequences.dim):
            needed.label, needed.site = positions.label or needed.label, positions.site or needed.site

    def _note_batch_norm(self, call: Call) -> None:
        """Require at least two rows, since in training batch norm refuses one value for each channel."""
        given = self._origins.of(call.get("input"))
        if not (call.op.functional and call.get("training")) or any(size > 1 for size in given.shape[2:]):
            return
        for field in self._origins.fields:
            if field.origin.fields & given.fields and field.origin.shape[:1] == given.shape[:1]:
                if all(earlier.tensor is not field.origin for earlier in self._contract.by_need[Need.ROWS]):
                    self._require(call, Need.ROWS, field.origin, Interval(2), dim=0)
                return

    def _require(
        self, call: Call, need: Need, tensor: Origin, allowed: Interval, table: Origin | None = None, **more: Any
    ) -> Requirement | None:
        if len(self._contract.by_need[need]) >= _MOST_OF_A_NEED:
            return None
        requirement = Requirement(need, tensor, allowed, call.op.label, call.site, table, **more)
        is_about_size = need in (Need.LENGTH, Need.ROWS)
        if self._uses.changed_fields & tensor.fields and (field := self._origins.field_of(tensor)):
            requirement.doubt = f"the step may rewrite `{field.name}`, or branch on it"
        elif is_about_size and self._uses.branched_on:
            requirement.doubt = "the step may branch on the batch's values"
        elif may_be_caught(call.frame, self._observer.outer_frames):
            requirement.doubt = MAY_BE_CAUGHT
        frames = list(frames_of_step(call.frame, self._observer.outer_frames))
        requirement.callers = frozenset(package_of(frame) for frame in frames if author_of(frame) <= Author.LIBRARY)
        if is_about_size:  # the user's code may count a list in the batch, while a library's takes tensors
            users = (frame.f_code for frame in frames if is_users(frame))
            requirement.size_readers = (*self._uses.size_readers, *users)
        self._contract.add(requirement)
        return requirement


def holds_labels(origins: Origins, contract: Contract, call: Call, lookup: Lookup) -> bool:
    """Whether the ids of this lookup are class labels."""
    if call.name == "one_hot":
        return True
    index = origins.of(lookup.ids)
    if call.name in EMBEDDINGS or index.from_model or lookup.indexed is None:
        return False
    if lookups.scores(origins, lookup) or any(known.tensor.fields & index.fields for known in contract.on_labels):
        return True
    maker = origins.of(lookup.indexed).maker().op.name
    if maker == "eye" or (maker in _BLANKS and lookup.dim > 0 and call.name in ("scatter", "setitem")):
        return True
    field = origins.field_of(index)
    is_last_of_pair = field is not None and field.path == (1,) and len(origins.fields) == 2
    is_label_field = field is not None and (is_last_of_pair or has_a_label_name(field))
    return is_label_field and (lookup.indexed.ndim == 1 or lookup.dim == lookup.indexed.ndim - 1)


def has_a_label_name(field: Field) -> bool:
    return any(map(_LABEL_WORD.fullmatch, words_of(field.name)))
