"""Parts of a model that stay as they are while the rest trains: in no optimizer, or frozen at its head."""

from collections.abc import Iterator
from itertools import combinations

from torch import nn

from sanity_callbacks.observe.origins import PARAMETER, Origin
from sanity_callbacks.ops.heads import head_of, head_width
from sanity_callbacks.ops.losses import INDEX_LIST_LOSSES
from sanity_callbacks.ops.optimizers import optimized, optimized_anywhere
from sanity_callbacks.plugin import Finding, Step, register
from sanity_callbacks.rules.common.gradient_paths import feeds
from sanity_callbacks.rules.common.update_wording import part
from sanity_callbacks.update.view import STEPS_JUDGED, OptimizerRecord, Updates, on_updates

_UNOPTIMIZED = "unoptimized-parameter"
_LEAST_VOCABULARY, _MOST_PADDING = 32, 8
_MOST_COMPARED = 8  # optimizers
FROZEN_HEAD = register(
    "frozen-head",
    "The head is frozen while the layers before it train.",
    "Wrapping a classifier with LoRA and no task type freezes its new head along with everything else, and the head "
    "keeps its random weights. This is a remark, since a head that is already trained may be meant to stay.",
    ("The loss falls far more slowly than it should.",),
    setup="model = nn.Sequential(model, nn.Linear(4, 4))\noptimizer = torch.optim.SGD(model.parameters(), lr=0.1)",
    failing="model[1].requires_grad_(False)\nF.cross_entropy(model(x), y).backward()\noptimizer.step()",
    fixed="F.cross_entropy(model(x), y).backward()\noptimizer.step()",
    quiet_for="A language model's head, a critic during its generator's turn, and a perceptual network.",
)


@on_updates(codes=_UNOPTIMIZED, hides="no-update")
def flag_twin_optimizers(step: Step, updates: Updates) -> Iterator[Finding]:
    """Flag two optimizers that take turns on the same parameters, beside a network that one of them was meant for."""
    own = [record for record in updates.stepped if len(record.judged) >= STEPS_JUDGED][:_MOST_COMPARED]
    for first, second in combinations(own, 2):
        take_turns = second.steps[0].number < first.steps[-1].number
        left_out = _left_out(updates) if first.held == second.held and take_turns else None
        if left_out and _was_meant_for(step, updates, first, second, left_out):
            name = part(step, left_out)
            yield step.finding(
                _UNOPTIMIZED,
                second.built_at or second.steps[0].site,
                f"two optimizers hold {part(step, first.held)} and none holds {name}, so that is never updated",
                f"build one of the two from the parameters of {name}",
                [f"they step at {first.steps[0].site} and at {second.steps[0].site}, and both networks get gradients"],
                "warning",
            )
            return


def _was_meant_for(
    step: Step, updates: Updates, first: OptimizerRecord, second: OptimizerRecord, network: set[int]
) -> bool:
    """Whether the network has a turn of its own. A teacher, backbone or perceptual network only serves the other."""
    rounds = [{update.round for update in record.steps} for record in (first, second)]
    if rounds[0] & rounds[1]:  # one backward pass serves both
        return not feeds(step.record, updates.ran, first.held, network, with_gradient=True)
    if any(one.reached & network and not one.reached & first.held for one in updates.passes):
        return True
    audited = filter(None, [(step.record, updates.ran), updates.later_step])
    has_one_turn = sum(any(round.reached & network for round in own) for own in rounds) == 1
    return has_one_turn and any(feeds(*one, network, first.held, with_gradient=False) for one in audited)


@on_updates(codes=_UNOPTIMIZED)
def mention_layers_in_no_optimizer(step: Step, updates: Updates) -> Iterator[Finding]:
    if left_out := _left_out(updates):
        first = next(record for record in updates.stepped if record.has_had_a_gradient)
        yield step.finding(
            _UNOPTIMIZED,
            first.built_at or first.steps[0].site,
            f"the weights of {part(step, left_out)} get gradients, and no optimizer holds them",
            "if that should train, build the optimizer after it is added or replaced; if not, freeze it",
            severity="remark",
            cause="left out",
        )


def _left_out(updates: Updates) -> set[int]:
    """The model's parameters that get gradients and are in no optimizer, while others are updated."""
    left_out = updates.reached - updates.held - optimized(updates.in_reach) - updates.edited_by_hand
    if not updates.applied or not left_out or not (left_out := left_out & updates.model().keys()) or updates.has_copies:
        return set()
    return left_out - optimized_anywhere()


@on_updates(codes=FROZEN_HEAD)
def mention_frozen_head(step: Step, updates: Updates) -> Iterator[Finding]:
    if not updates.applied or updates.has_several_optimizers or updates.has_copies:
        return
    losses = [loss for loss in step.record.backpropagated_losses() if loss.name not in INDEX_LIST_LOSSES]
    heads = [head_of(loss.prediction) for loss in losses if step.origins.field_behind(loss.target)]
    if not heads or not all(head and _is_frozen(head) and not _scores_tokens(step, head) for head in heads):
        return
    if (head := heads[0]) and head.site.layer in step.modules:
        yield step.finding(
            FROZEN_HEAD,
            head.site,
            f"the head {step.layer(head.site.layer)} is frozen while the layers before it train",
            "if the head is new, unfreeze it; with PEFT, give the config a `task_type` or `modules_to_save`",
            severity="remark",
        )


def _is_frozen(head: Origin) -> bool:
    weights = [parent for parent in head.parents if parent.op is PARAMETER]
    return head.grad and bool(weights) and not any(weight.grad for weight in weights)


def _scores_tokens(step: Step, head: Origin) -> bool:
    """Whether the head scores a vocabulary, whose table may be padded or lie in another model."""
    width, is_per_token = head_width(head), head.op.name == "linear" and len(head.shape) > 2
    tables = [module.num_embeddings for module in step.modules if isinstance(module, nn.Embedding)]
    if is_per_token and (width >= _LEAST_VOCABULARY or (width > 2 and width in tables)):  # two rows are token types
        return True
    return width > _MOST_PADDING and any(abs(rows - width) <= _MOST_PADDING for rows in tables)
