"""A stretch of a plain loop that is audited on a guess, and shows as it runs whether it is a step."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import children, leaves
from sanity_callbacks.introspect.weak import WeakList, weak_batch
from sanity_callbacks.loop import stack
from sanity_callbacks.loop.batch_variables import BatchVariables
from sanity_callbacks.loop.hooks import LoaderPass
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import CASTS, MOVES, Origin, ancestry
from sanity_callbacks.session.session import Session
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.followers import Follower

_MOST_INNER_ITERATIONS = 6  # on one batch, such as a critic's five before its generator's turn
_MOST_NAMED = 16  # models, since each takes a search of the user's variables


class Batch(NamedTuple):
    """A batch from a loader, held weakly: `value()` returns it."""

    value: Callable[[], Any]
    loader_pass: LoaderPass
    number: int  # in the pass
    address: int  # the `id` of the object itself, which `value` may only rebuild


def whole_batch(batches: Sequence[Batch]) -> Any:
    """The step's batch, or None. The batches of several loaders make a list, as `zip` gives them."""
    values = [batch.value() for batch in batches]
    return values[0] if len(values) == 1 else values or None


def _with_parts(batch: Batch, replacement: Callable[[Any, Any], Any]) -> Batch:
    """A copy of the batch, with `replacement(key, part)` for each part of a plain list, tuple or dict."""
    value = batch.value()
    if type(value) in (list, tuple, dict):
        parts = {key: replacement(key, part) for key, _, part in children(value)}
        value = parts if type(value) is dict else list(parts.values())
    return batch._replace(value=weak_batch(value))


def is_learning(model: nn.Module) -> bool:
    """Whether autograd would record a call of this model for a backward pass."""
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in nn.Module.parameters(model))


class Candidate(Follower):
    """One audit that is open, and what the loop has done since it opened."""

    def __init__(self, session: Session, info: StepInfo, batches: Sequence[Batch], reason: Hashable) -> None:
        """`reason` identifies the event that opened the audit."""
        self.info, self.batches, self.reason = info, batches, reason
        self.opened_at = stack.place()
        self.is_counted = False
        self.is_for_a_suspect = False
        self._fetches_to_wait: int | None = None  # while the loop still works on batches that came before its own
        self.variables = BatchVariables(type(info.batch), batches[0].address if len(batches) == 1 else 0)
        self.learners: WeakList[nn.Module] = WeakList()  # the models that ran with gradients
        self.has_run_in_train_mode = False
        self._session = session
        self._errors_before = session.errors_raised
        self._findings_before = len(session.report.findings)
        self._layers: WeakList[nn.Module] = WeakList()
        self._main_name: str | None = None
        self._calls: set[tuple[int, stack.Place]] = set()
        self._calls_before_backward: set[tuple[int, stack.Place]] = set()
        self._backwards: Counter[stack.Place] = Counter()
        self._audit = session.possible_step(info, self)
        self._record = self._audit.step.record

    def open(self) -> None:
        try:
            self._audit.open()
        except Exception:
            self.count()
            raise
        finally:
            self.info.batch = self.info.inputs = None  # the loop may let go of either long before the step ends

    def count(self) -> None:
        """Count this candidate as a real step, once."""
        if not self.is_counted:
            self.is_counted = True
            self._session.count(self.info)

    def mark_for_suspect(self, fetches_before_use: int) -> None:
        self.is_for_a_suspect, self._fetches_to_wait = True, fetches_before_use or None

    @property
    def is_waiting(self) -> bool:
        return self._fetches_to_wait is not None

    def waits_through_a_fetch(self) -> bool:
        if not self._fetches_to_wait:
            return False
        self._fetches_to_wait -= 1
        return True

    def waits_through_a_call(self, inputs: Any) -> bool:
        """Whether the audit still waits for its batch after this call. It stops once a model gets part of it."""
        if self.is_waiting and (self.is_too_long or any(origin.fields for origin in self._origins_in(inputs))):
            self._fetches_to_wait = None
        return self.is_waiting

    def close(self, error: BaseException | None = None) -> None:
        self.count()
        original = self.variables.original_at(error, self._record.origins) if error else None
        self.info.batch = whole_batch(self.batches) if original is None else original
        try:
            self._audit.close(error)
        finally:
            self.info.batch = None

    def drop(self) -> None:
        self._audit.drop()

    @property
    def has_called_a_model(self) -> bool:
        return bool(self._calls)

    @property
    def has_loss(self) -> bool:
        return bool(self._record.losses)

    @property
    def has_loss_with_gradient(self) -> bool:
        return any(loss.result.grad for loss in self._record.losses)

    @property
    def has_findings(self) -> bool:
        return len(self._session.report.findings) > self._findings_before

    @property
    def has_raised(self) -> bool:
        return self._session.errors_raised > self._errors_before

    @property
    def is_too_long(self) -> bool:
        return not self._record.origins.is_complete

    @property
    def awaits_a_fetch(self) -> bool:
        """Whether a loop over a loader will say when the step is over. After `next(iter(loader))` none will."""
        return any(batch.loader_pass.iterator() is not None for batch in self.batches)

    def has_batch_from(self, loader_pass: LoaderPass) -> bool:
        return any(batch.loader_pass is loader_pass for batch in self.batches)

    def batch_as_left(self) -> Batch:
        """The step's only batch, with each tensor as a prefetcher has left it: moved, cast or scaled."""
        (batch,), origins = self.batches, self._record.origins
        alive = ((origins.field_of(origin), origin.tensor()) for origin in origins)
        latest = {field.path: tensor for field, tensor in alive if field and tensor is not None}
        return _with_parts(batch, lambda key, part: latest.get((key,), part))

    def source_of(self, inputs: Any, earlier: Sequence[Batch]) -> Batch | None:
        """The earlier batch that these inputs come from, with its tensors as moved. None if they use its own batch."""
        given = self._origins_in(inputs)
        sources = set() if any(origin.fields for origin in given) else {id(o.tensor()) for o in ancestry(given)}
        alive = ((origin.maker(MOVES | CASTS), origin.tensor()) for origin in self._record.origins)
        moved = {id(first.tensor()): tensor for first, tensor in alive if tensor is not None}
        with torch_internals.Untracked():
            for batch in earlier:
                if any(id(leaf.value) in sources for leaf in leaves(batch.value(), "", kinds=(Tensor,))):
                    return _with_parts(batch, lambda _, part: part if part is None else moved.get(id(part), part))
        return None

    def _origins_in(self, inputs: Any) -> list[Origin]:
        with torch_internals.Untracked():
            return [self._record.origins.of(leaf.value) for leaf in leaves(inputs, "", kinds=(Tensor,))]

    def has_seen_built(self, model: nn.Module) -> bool:
        """Whether the model was built during this audit, which then opened while the script was still setting up."""
        built = self._record.uses.layers_built
        is_new = bool(built) and model not in self._layers
        return is_new and any(id(layer) in built for layer in nn.Module.modules(model))

    def starts_iteration(self, model: nn.Module, place: stack.Place) -> bool:
        """Whether this call begins another step. A cell or a decoder is called from one place many times in one."""
        call = id(model), place
        if call not in self._calls:
            return False
        if self.info.stage == "train" and not self._backwards:
            return self.is_too_long
        if self.awaits_a_fetch:
            return self.is_too_long and self.info.stage != "train"
        return self.info.stage != "train" or call in self._calls_before_backward

    def note_call(self, called: nn.Module, place: stack.Place) -> None:
        if not self._calls:
            self.variables.learn(self._record.origins)
        self._calls.add((id(called), place))
        self.has_run_in_train_mode |= called.training
        if called not in self._layers:
            self._add_model(called)
        if called not in self.learners and is_learning(called):
            self.learners.extend([called])

    def _add_model(self, called: nn.Module) -> None:
        roots = self.info.roots
        name, model = stack.whole_model(called) if len(roots) < _MOST_NAMED else (type(called).__name__, called)
        is_known = model in self._layers and any(model is root for root in roots.values())
        self._layers.extend((called, *nn.Module.modules(model)))
        if is_known:
            return
        if self._main_name is None and (is_learning(model) or self.info.stage != "train"):
            self._main_name, name = name, ""  # the main model's layers go by their own names
        elif self._main_name and "" in roots and is_learning(model):  # of two that learn, neither is the main one
            roots[self._main_name] = roots.pop("")
        self._audit.add_model(f"{name} {len(roots) + 1}" if name in roots else name, model)

    def note_backward(self) -> None:
        self._backwards[stack.place()] += 1
        self._calls_before_backward |= self._calls

    @property
    def reached_backward_limit(self) -> bool:
        """Whether one line has called `backward` too often for one step. Some loops show iterations no other way."""
        most = _MOST_INNER_ITERATIONS if self._calls or self.awaits_a_fetch else 2
        return max(self._backwards.values(), default=0) >= most

    def wants(self, op: Op) -> bool:
        return op.name in ("backward", "grad") and op.label != ".grad"

    def before(self, call: Call) -> None:
        """Count the step when `torch.autograd.backward` or `grad` trains. A gradient of an input alone does not."""
        asked_for = tensors_in((call.args, list(call.kwargs.values())))
        trains = call.name == "backward" or any(isinstance(tensor, nn.Parameter) for tensor in asked_for)
        if trains and self.info.stage == "train" and not self.is_waiting:
            self.count()
            if not self._backwards or call.name == "grad":
                self.note_backward()
