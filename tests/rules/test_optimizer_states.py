import torch
from crashing import assert_explained, ending_of
from support import (
    Task,
    callback_for,
    loader,
    mlp,
    table,
    trainer,
)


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
