"""A stretch of a plain loop that is audited on a guess, and shows as it runs whether it is a step.

A training step is the work that an update depends on. An evaluation step is a pass that no update depends on, and that
the loop has set apart: by eval mode, or by a loader of its own. Anything else is a side pass, and is dropped.
"""

from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sanity_callbacks.introspect import torch_internals
from sanity_callbacks.introspect.containers import children, leaves
from sanity_callbacks.introspect.graph_internals import nodes_behind, nodes_made, number_of
from sanity_callbacks.introspect.weak import WeakList, weak_batch
from sanity_callbacks.loop import stack
from sanity_callbacks.loop.batch_variables import BatchVariables
from sanity_callbacks.loop.hooks import LoaderPass
from sanity_callbacks.loop.stack import ModelCall
from sanity_callbacks.observe.calls import Call, tensors_in
from sanity_callbacks.observe.ops import Op
from sanity_callbacks.observe.origins import CASTS, MOVES, Field, Origin, ancestry
from sanity_callbacks.session.session import Session
from sanity_callbacks.step.adapter import StepInfo
from sanity_callbacks.step.followers import Follower

TRAIN, VALIDATION = "train", "validation"

_MOST_INNER_ITERATIONS = 6  # on one batch, such as a critic's five before its generator's turn
_MOST_INPUT_ROUNDS = 100  # of an attack
_MOST_NAMED = 16  # models, since each takes a search of the user's variables


class State(Enum):
    """What a stretch has shown so far. It only moves down this list, except as `ROUND` says."""

    WAITING = auto()  # its batch was fetched ahead, and the loop still works on earlier ones
    UNPROVED = auto()  # it may yet be a step of either kind, or none
    EVALUATION = auto()  # a trained model has run in it with no gradient
    ROUND = auto()  # its backward passes have served an input, as an attack's do; the next one leads to TRAINING again
    TRAINING = auto()  # a backward pass has run; the loop's return to a call that led to it begins the next step
    UPDATED = auto()  # an optimizer has stepped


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
    """Whether a backward pass could give gradients to this model for a call of it now."""
    has_backward = torch.is_grad_enabled() or torch_internals.is_in_a_custom_forward()  # as with an adjoint solver
    return has_backward and any(weight.requires_grad for weight in nn.Module.parameters(model))


class Candidate(Follower):
    """One audit that is open, and what the loop has done since it opened."""

    def __init__(self, session: Session, info: StepInfo, batches: Sequence[Batch], reason: Hashable) -> None:
        """`reason` identifies the event that opened the audit."""
        self.info, self.batches, self.reason = info, batches, reason
        self.opened_at = stack.place()
        self.state = State.UNPROVED
        self.is_for_a_suspect = False
        self.awaited: WeakList[Optimizer] | None = None  # if it was opened for optimizers that start late
        self._fetches_to_wait = 0
        self.variables = BatchVariables(type(info.batch), batches[0].address if len(batches) == 1 else 0)
        self.learners: WeakList[nn.Module] = WeakList()  # the models that ran with gradients
        self.calls: set[ModelCall] = set()
        self.own_calls: set[ModelCall] = set()  # those that were given its batch, and are part of its training
        self._session = session
        self._errors_before = session.errors_raised
        self._findings_before = len(session.report.findings)
        self._layers: WeakList[nn.Module] = WeakList()
        self._calls_on_the_batch: set[ModelCall] = set()
        self._calls_before_backward: set[ModelCall] = set()
        self._backwards: list[stack.Place] = []
        self._input_rounds = 0
        self._inputs: list[tuple[int, list[Field]]] = []  # of calls with gradients, after how many autograd nodes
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

    @property
    def is_counted(self) -> bool:
        return self.state not in (State.WAITING, State.UNPROVED)

    @property
    def is_waiting(self) -> bool:
        return self.state is State.WAITING

    def count(self) -> None:
        """Count this candidate as a real step, once."""
        if not self.is_counted:
            self.state = State.TRAINING if self.info.stage == TRAIN else State.EVALUATION
            self._session.count(self.info)

    def mark_for_suspect(self, fetches_before_use: int) -> None:
        self.is_for_a_suspect, self._fetches_to_wait = True, fetches_before_use
        self.state = State.WAITING if fetches_before_use else self.state

    def waits_through_a_fetch(self) -> bool:
        if not (self.is_waiting and self._fetches_to_wait):
            return False
        self._fetches_to_wait -= 1
        return True

    def waits_through_a_call(self, inputs: Any) -> bool:
        """Whether the audit still waits for its batch after this call. It stops once a model gets part of it."""
        if self.is_waiting and (self.is_too_long or self.is_source_of(inputs)):
            self.state = State.UNPROVED
        return self.is_waiting

    def stage_shown(self, has_trained: bool, has_missed_a_backward: bool) -> str | None:
        """The stage of the step that this has been, now that it is over. None if it was a side pass."""
        stage = self.info.stage
        if self.is_counted or self.has_findings:
            return stage
        if self.is_waiting:
            return None
        if stage == TRAIN and self._has_loss_with_a_graph:
            return TRAIN if has_missed_a_backward else None  # as where the losses of several batches are summed first
        # A model may only be probed, or make features. A loss shows that it is evaluated.
        is_set_apart = not any(call.is_training for call in self.calls) or (has_trained and bool(self.batches))
        is_evaluated = self.has_loss and self.has_called_a_model and is_set_apart
        return VALIDATION if is_evaluated and (stage == VALIDATION or not has_trained) else None

    def close(self, error: BaseException | None = None) -> None:
        self.count()
        original = self.variables.original_at(error, self._record.origins) if error else None
        self.info.batch = whole_batch(self.batches) if original is None else original
        try:
            self._audit.close(error)
        finally:
            self.info.batch = None

    def drop(self, is_a_side_pass: bool = True) -> None:
        if self.is_counted:
            self._session.count(self.info, -1)
        self._audit.drop(is_a_side_pass)

    @property
    def has_called_a_model(self) -> bool:
        return bool(self.calls)

    @property
    def has_loss(self) -> bool:
        return bool(self._record.losses)

    @property
    def _has_loss_with_a_graph(self) -> bool:
        return any(loss.result.grad for loss in self._record.losses)

    @property
    def has_untrained_loss(self) -> bool:
        """Whether a model in train mode has given a loss with a graph, which no backward pass has followed."""
        return self._has_loss_with_a_graph and not self.is_counted and any(call.is_training for call in self.calls)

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

    def is_trained_on(self, inputs: Any) -> bool:
        """Whether a training call gets the loader's batch that this has only evaluated, as for pseudo-labels."""
        return bool(self.batches) and not (self.has_findings or self.is_for_a_suspect) and self.is_source_of(inputs)

    def is_source_of(self, inputs: Any) -> bool:
        return any(origin.fields for origin in self._origins_in(inputs))

    def _origins_in(self, inputs: Any) -> list[Origin]:
        with torch_internals.Untracked():
            return [self._record.origins.of(leaf.value) for leaf in leaves(inputs, "", kinds=(Tensor,))]

    def has_seen_built(self, model: nn.Module) -> bool:
        """Whether the model was built during this audit, which then opened while the script was still setting up."""
        built = self._record.uses.layers_built
        is_new = bool(built) and model not in self._layers
        return is_new and any(id(layer) in built for layer in nn.Module.modules(model))

    def is_ended_by(self, model: nn.Module, call: ModelCall, has_missed_a_backward: bool) -> bool:
        """Whether this call begins another step. A cell or a decoder is called from one place many times in one."""
        is_repeat = call in self.calls
        if self.info.stage != TRAIN:
            return is_repeat and (self.is_too_long or not self.awaits_a_fetch)
        if self.state is State.UNPROVED:
            return is_repeat and self.is_too_long and not has_missed_a_backward
        if self.state is State.UPDATED and self.awaited is not None:
            return True
        if self.awaits_a_fetch:
            return False
        is_evaluation = not (call.is_training or call.has_gradients) and model in self.learners
        if self.state is State.ROUND:
            return is_repeat and self.is_too_long
        return is_evaluation or call in self._calls_before_backward

    def note_call(self, called: nn.Module, call: ModelCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.calls:
            self.variables.learn(self._record.origins)
        if call not in self.calls:
            self.calls.add(call)
            if self.is_source_of((args, kwargs)):
                (self.own_calls if self.is_counted and self.awaits_a_fetch else self._calls_on_the_batch).add(call)
            if not (self.batches or self.is_counted) and len(self._inputs) < _MOST_NAMED and is_learning(called):
                self._inputs.append((nodes_made(), self._as_fields(args, kwargs) if len(self.calls) > 1 else []))
        if called not in self._layers:
            self._add_model(called)
        if called not in self.learners and is_learning(called):
            self.learners.extend([called])

    def _as_fields(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Field]:
        with torch_internals.Untracked():
            named = stack.named_inputs(args, kwargs).items()
            given = (leaf for name, value in named for leaf in leaves(value, name, kinds=(Tensor,)))
            return [Field(leaf.name, leaf.path, (), self._record.origins.of(leaf.value)) for leaf in given]

    def _choose_inputs(self, losses: Any) -> None:
        """With no loader, the batch is what the first call behind the loss was given. Earlier calls may only act."""
        inputs, self._inputs = self._inputs, []
        if any(fields for _, fields in inputs):
            with torch_internals.Untracked():
                first = min(map(number_of, nodes_behind(loss.grad_fn for loss in tensors_in(losses))), default=0)
            if chosen := next((fields for start, fields in reversed(inputs) if start <= first), None):
                self._audit.set_inputs(chosen)

    def _add_model(self, called: nn.Module) -> None:
        roots = self.info.roots
        name, model = stack.whole_model(called) if len(roots) < _MOST_NAMED else (type(called).__name__, called)
        is_known = model in self._layers and any(model is root for root in roots.values())
        self._layers.extend((called, *nn.Module.modules(model)))
        if is_known:
            return
        if not self.info.main_name and (is_learning(model) or self.info.stage != TRAIN):
            self.info.main_name, name = name, ""  # the main model's layers go by their own names
        elif self.info.main_name and "" in roots and is_learning(model):  # of two that learn, neither is the main one
            roots[self.info.main_name] = roots.pop("")
        self._audit.add_model(f"{name} {len(roots) + 1}" if name in roots else name, model)

    def note_earlier_backward(self) -> None:
        """Note the backward pass at whose end this stretch has opened, for want of any other sign."""
        self._backwards.append(stack.place())

    def note_backward(self) -> None:
        self.count()
        self.state = State.TRAINING if self.state is State.ROUND else self.state
        self._backwards.append(stack.place())
        self._calls_before_backward |= self.calls
        self.own_calls |= self._calls_on_the_batch

    def note_optimizer_step(self, optimizer: Optimizer) -> None:
        self.info.is_resumed |= self.state is State.TRAINING and bool(optimizer.state)
        has_closure = isinstance(optimizer, torch.optim.LBFGS)  # which has yet to run
        is_without_backward = self.state is State.UNPROVED and not has_closure and (self.learners or self.has_loss)
        if is_without_backward or self.state is State.ROUND:
            self.note_backward()
        is_awaited = self.awaited is None or any(one.param_groups is optimizer.param_groups for one in self.awaited)
        if self.state is State.TRAINING and is_awaited:
            self.state = State.UPDATED

    @property
    def reached_backward_limit(self) -> bool:
        """Whether one line has called `backward` too often for one step. Some loops show iterations no other way."""
        most = _MOST_INNER_ITERATIONS if self.calls or self.awaits_a_fetch else 2
        return bool(self._backwards) and self._backwards.count(self._backwards[-1]) >= most

    def wants(self, op: Op) -> bool:
        return op.name in ("backward", "grad")

    def before(self, call: Call) -> None:
        """Count the step when `torch.autograd.backward` or `grad` trains. A gradient of an input alone does not."""
        if self.info.stage != TRAIN or self.is_waiting:
            return
        asked_for = tensors_in((call.args, list(call.kwargs.values())))
        has_a_parameter = any(isinstance(tensor, nn.Parameter) for tensor in asked_for)
        if call.op.label == ".grad":
            if not has_a_parameter:
                self._note_input_round()
        elif call.name == "backward" or has_a_parameter:
            self._choose_inputs(call.args[:1])
            if not self._backwards or call.name == "grad":
                self.note_backward()

    def _note_input_round(self) -> None:
        """Take back the latest backward pass, since the loop reads the gradient that it gave to an input."""
        if self.state is State.TRAINING and self.learners and self._input_rounds < _MOST_INPUT_ROUNDS:
            self.state, self._input_rounds = State.ROUND, self._input_rounds + 1
            del self._backwards[-1:]
