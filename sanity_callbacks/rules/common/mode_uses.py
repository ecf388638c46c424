"""The calls of a step whose result depends on the mode, for the rules on evaluation and on training."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sanity_callbacks.introspect.sites import Site
from sanity_callbacks.observe.origins import Origin
from sanity_callbacks.ops.gradients import Stamp
from sanity_callbacks.plugin import Finding, Step
from sanity_callbacks.rules.common.update_wording import listed


class ModeUse(NamedTuple):
    """A call of dropout or of a batch norm that has statistics."""

    site: Site
    result: Origin
    is_active: bool
    layer_was_training: bool
    statistics: Stamp | None  # of a batch norm's running mean, straight after the call
    switches_before: int


@dataclass
class ModeUses:
    """The calls of one step whose result depends on the mode, and its comparisons."""

    calls: list[ModeUse] = field(default_factory=list)
    comparisons: list[Origin] = field(default_factory=list)
    predictions: list[tuple[Site, Origin]] = field(default_factory=list)  # where it first picks from scores, and those
    remarks: list[Finding] = field(default_factory=list)  # which hold if it is a side pass
    scorings: int = 0  # that were looked at for such a remark
    training: set[int] | None = None  # the layers that were in train mode at the first active call
    training_at_backward: set[int] | None = None  # the same when the first loss was trained


def layer_names(step: Step, uses: list[ModeUse]) -> str:
    return listed(list(dict.fromkeys(step.names.layer(use.site.layer) or "" for use in uses)))
