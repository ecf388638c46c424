import pytest
import torch
from support.crashing import assert_explained, ending_of
from support.runs import (
    Task,
    audited_block,
    callback_for,
    loader,
    mlp,
    table,
    trainer,
)
from torch.utils._python_dispatch import TorchDispatchMode


def resumed(change, device="cpu"):
    earlier = mlp()
    saved = torch.optim.Adam(earlier.parameters())
    earlier(table()[0]).sum().backward()
    saved.step()

    class Resumed(Task):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def on_train_start(self):
            for parameter, state in zip(self.parameters(), saved.state.values(), strict=True):
                self.optimizers().state[parameter] = state | {"exp_avg": change(state["exp_avg"])}

    def fit(callbacks):
        trainer(*callbacks, device=device).fit(Resumed(mlp()), loader(*table()))

    return ending_of(fit, callback_for("lightning"))


def test_state_left_on_the_host(device):
    outcome = resumed(lambda average: average, device)
    assert_explained(outcome, "tensor-device", "Adam's `exp_avg`", "`net.0.weight` is on cpu", "load_state_dict")
    assert outcome.finding.file == __file__ or "support" in outcome.finding.file


def test_state_of_another_dtype():
    assert_explained(resumed(torch.Tensor.double), "tensor-dtype", "is float64, but the parameter is float32")


def test_state_of_another_model():
    assert_explained(resumed(lambda average: average[:3]), "tensor-shape", "(3, 6)", "(10, 6)", "new optimizer")


class FusedAsOnCuda(TorchDispatchMode):
    """CUDA's kernel has one complaint for any difference."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket is torch.ops.aten._fused_adamw_:
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
        return op(*args, **kwargs or {})


def refused_by_the_fused_kernel(change):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(table()[0]).sum().backward()
    optimizer.step()
    state = optimizer.state[model[0].weight]
    state["exp_avg"] = change(state["exp_avg"])

    def step():
        with FusedAsOnCuda():
            optimizer.step()

    return audited_block(step, model)


@pytest.mark.parametrize(
    ("change", "code", "fact"),
    [
        (lambda average: average[:3], "tensor-shape", "has shape (3, 6)"),
        (lambda average: average.T.contiguous().T, "tensor-shape", "has strides (1, 10)"),
        (torch.Tensor.double, "tensor-dtype", "is float64"),
    ],
)
def test_the_one_complaint_of_a_fused_kernel(change, code, fact):
    assert_explained(refused_by_the_fused_kernel(change), code, "`exp_avg` for `0.weight`", fact)


def test_that_complaint_with_no_misfit_in_sight_gets_no_finding():
    assert refused_by_the_fused_kernel(lambda average: average).codes == []
