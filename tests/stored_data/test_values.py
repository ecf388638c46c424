"""NaN, inf and targets outside [0, 1] in late rows."""

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from skorch import NeuralNetRegressor
from skorch.callbacks import Callback, GradientNormClipping
from support.late import (
    LATE,
    Cases,
    Run,
    Stepping,
    assert_confirmed,
    assert_foreseen,
    assert_trains_on,
    batches,
    holding,
    with_late,
)
from support.runs import CLASSES, FEATURES, ROWS, Evaluated, Task, callback_for, fitted, mlp, outcome_of, table
from torch import nn

from sanity_callbacks.stored import search

fault, healthy = Cases(), Cases()


def features(value=torch.nan):
    return with_late(table()[0], value, 3)


def on_features(forward, value=torch.nan, **parts):
    task = Stepping(lambda m, batch: F.cross_entropy(forward(m, batch[0]), batch[1]), **{"net": mlp()} | parts)
    return Run(task, batches(features(value), table()[1]))


def on_targets(loss, value=torch.nan, kind=Task):
    return Run(kind(mlp(1), loss), batches(table()[0], with_late(torch.rand(ROWS, 1), value)))


@fault("inf", f"row {LATE}")
def standardised_in_the_step():
    return on_features(lambda m, x: m.net((x - x.mean(0)) / 2), torch.inf)


@fault("NaN", "(Conv1d)")
def a_convolution():
    return on_features(lambda m, x: m.net(x.unsqueeze(1)).mean(2), net=nn.Conv1d(1, CLASSES, 3))


@fault("NaN", "(LSTM)")
def a_recurrent_layer():
    return on_features(lambda m, x: m.net(x[..., None])[0][:, -1], net=nn.LSTM(1, CLASSES, batch_first=True))


@fault("NaN", "net.0")
def behind_a_frozen_layer():
    return on_features(lambda m, x: m.net(m.stem(x).relu()), stem=nn.Linear(FEATURES, FEATURES).requires_grad_(False))


@fault("NaN", "net.0")
def multiplied_by_a_mask():
    return on_features(lambda m, x: m.net(x * torch.tensor([1, 1, 1, 0, 1, 1])))


@fault("NaN")
def a_hand_written_loss():
    return on_targets(lambda out, y: ((out - y) ** 2).mean())


@fault("NaN", "F.huber_loss")
def a_huber_loss():
    return on_targets(lambda out, y: F.huber_loss(out.squeeze(1), y.view(-1)))


@fault("NaN", "F.binary_cross_entropy")
def a_binary_target():
    return on_targets(lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))


@fault("NaN", "with_logits")
def a_binary_target_for_logits():
    return on_targets(F.binary_cross_entropy_with_logits)


@fault("NaN")
def a_loss_that_is_logged():
    def loss(out, y):
        value = F.mse_loss(out, y)
        print(value.item())
        return value

    return on_targets(loss)


@fault("NaN", "net.0")
def an_autoencoder():
    return Run(Stepping(lambda m, x: F.mse_loss(m.net(x[0]), x[0]), net=mlp(FEATURES)), batches(features()))


def framed(read, **more):
    frame = pd.DataFrame(features().double().numpy(), columns=list("abcdef")).assign(label=table()[1].numpy(), **more)
    return Run(Task(mlp()), batches(holding(read, frame=frame, columns=list("abcdef"))))


@fault("NaN", f'row {LATE} of `Held.frame["d"]`')
def a_frames_column():
    def read(self, row):
        return self.frame[self.columns].iloc[row].to_numpy(np.float32), self.frame["label"].iloc[row]

    return framed(read, unused=np.nan, name="text")


@fault("NaN", '["d"]')
def a_frames_row():
    return framed(lambda self, row: (self.frame.iloc[row, :-1].to_numpy(np.float32), self.frame["label"][row]))


@fault("NaN", f"row {LATE} of `Held.data`")
def a_matrix_with_the_target_in_it():
    data = torch.cat([features(), torch.rand(ROWS, 1)], 1)
    dataset = holding(lambda self, row: (self.data[row, :-1], self.data[row, -1:]), data=data)
    return Run(Task(mlp(1), F.mse_loss), batches(dataset))


@fault("NaN", f'row {LATE} of `Held.file["signals"]`')
def an_hdf5_file():
    h5py = pytest.importorskip("h5py")
    file = h5py.File(f"{len(h5py.h5f.get_obj_ids())}.h5", "w")
    file["signals"], file["y"] = features().numpy(), table()[1].numpy()
    return Run(
        Task(mlp()), batches(holding(lambda self, row: (self.file["signals"][row], self.file["y"][row]), file=file))
    )


@fault("NaN", '"x"')
def a_null_in_arrow():
    x = features().tolist()
    x[LATE][3] = None
    rows = pytest.importorskip("datasets").Dataset.from_dict({"x": x, "label": table()[1].tolist()})
    task = Stepping(lambda m, batch: F.cross_entropy(m.net(batch["x"]), batch["label"]), net=mlp())
    return Run(task, batches(rows.with_format("torch")))


@fault("NaN", "at least 1 of 42 rows", f"entry {LATE} of `Held.series`")
def windows_on_a_series():
    def read(self, row):
        return self.series[row : row + FEATURES], self.series[row + FEATURES, None]

    return Run(Task(mlp(1), F.mse_loss), batches(holding(read, ROWS - FEATURES, series=features()[:, 3])))


@healthy()
def filled_in_the_step():
    return on_features(lambda m, x: m.net(x.nan_to_num()))


@healthy()
def filled_in_place():
    def forward(m, x):
        x[x != x] = 0
        return m.net(x)

    return on_features(forward)


@healthy("the step may rewrite such values")
def filled_only_when_it_must():
    return on_features(lambda m, x: m.net(x.nan_to_num() if x.isnan().any() else x))


@healthy()
def other_columns_are_picked():
    return on_features(lambda m, x: m.net(x[:, [0, 1, 2, 4, 5, 5]]))


@healthy()
def inf_is_clamped():
    return on_features(lambda m, x: m.net(x.clamp(-5, 5)), torch.inf)


@healthy()
def inf_is_squashed():
    return on_features(lambda m, x: m.net(x.tanh() + 1 / (1 + x * x) + torch.ones(1) / x + 2 ** -x.abs()), torch.inf)


@healthy()
def a_mask_of_minus_inf_on_the_scores():
    task = Stepping(lambda m, batch: F.cross_entropy(m.net(batch[0]) + batch[2], batch[1]), net=mlp())
    return Run(task, batches(*table(), with_late(torch.zeros(ROWS, CLASSES), -torch.inf, 0)))


@healthy()
def a_mask_of_minus_inf_for_attention():
    def step(m, batch):
        x = batch[0][..., None].expand(-1, -1, CLASSES)
        return F.cross_entropy(m.net(x, x, x, key_padding_mask=batch[2])[0].mean(1), batch[1])

    task = Stepping(step, net=nn.MultiheadAttention(CLASSES, 1, batch_first=True))
    return Run(task, batches(*table(), with_late(torch.zeros(ROWS, FEATURES), -torch.inf, 0)))


@healthy()
def an_upper_limit_of_inf():
    return on_targets(lambda out, y: (out - y).relu().square().mean(), torch.inf)


@healthy()
def missing_targets_are_replaced():
    return on_targets(lambda out, y: F.mse_loss(out, torch.where(y.isnan(), out.detach(), y)))


@healthy()
def missing_targets_are_masked_after_the_loss():
    return on_targets(lambda out, y: F.l1_loss(out, y, reduction="none").nanmean())


@healthy("branch on them or on the loss")
def a_batch_with_a_bad_loss_is_left_out():
    def loss(out, y):
        value = F.mse_loss(out, y)
        return value if value.isfinite() else None

    return on_targets(loss)


@healthy("branch on them or on the loss")
def the_loss_is_tested_in_python():
    def loss(out, y):
        value = F.mse_loss(out, y)
        return None if np.isnan(value.item()) else value

    return on_targets(loss)


def scrub(module):
    for parameter in module.parameters():
        parameter.grad.nan_to_num_(0, 0, 0)


@healthy("`Scrubbing.on_after_backward` may keep it")
def the_module_scrubs_its_gradients():
    class Scrubbing(Task):
        def on_after_backward(self):
            scrub(self)

    return on_targets(F.mse_loss, kind=Scrubbing)


@healthy("on_before_optimizer_step")
def a_callback_scrubs_the_gradients():
    class Scrubbing(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            scrub(module)

    run = on_targets(F.mse_loss)
    run.settings["callbacks"] = [Scrubbing()]
    return run


@healthy("may keep it")
def a_manual_step_scrubs_the_gradients():
    class Manual(Task):
        def __init__(self, *given):
            super().__init__(*given)
            self.automatic_optimization = False

        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(super().training_step(batch, index))
            scrub(self)
            self.optimizers().step()

    return on_targets(F.mse_loss, kind=Manual)


@healthy("a hook on a gradient")
def parameters_scrub_their_gradients():
    run = on_targets(F.mse_loss)
    for parameter in run.task.parameters():
        parameter.register_hook(torch.nan_to_num)
    return run


@healthy("a hook on a gradient")
def the_output_scrubs_its_gradient():
    def loss(out, y):
        out.register_hook(lambda gradient: gradient.nan_to_num())
        return F.mse_loss(out, y)

    return on_targets(loss)


@healthy("Careful.step")
def the_optimizer_leaves_bad_steps_out():
    class Careful(torch.optim.SGD):
        def step(self, closure):
            if closure().isfinite():
                super().step()

    run = on_targets(F.mse_loss)
    run.task.configure_optimizers = lambda: Careful(run.task.parameters(), lr=0.01)
    return run


@healthy()
def a_field_that_is_only_logged():
    def step(m, batch):
        scores = m.net(batch[0])
        m.log("error", F.mse_loss(scores[:, 0], batch[2]))
        return F.cross_entropy(scores, batch[1])

    return Run(Stepping(step, net=mlp()), batches(*table(), features()[:, 3]))


@healthy()
def a_frames_unused_column():
    return framed(lambda self, row: (self.frame.iloc[row, [0, 1, 2, 4, 5, 5]].to_numpy(np.float32), row % CLASSES))


@healthy()
def void_targets_are_masked_out():
    return on_targets(lambda out, y: F.binary_cross_entropy(out.sigmoid()[y < 255], y[y < 255]), 255)


@healthy()
def void_targets_get_no_weight():
    return on_targets(lambda out, y: F.binary_cross_entropy_with_logits(out, y, weight=(y >= 0).float()), -1)


@healthy()
def pixel_values_are_scaled():
    dataset = holding(lambda self, row: (self.x[row], self.y[row] / 255), x=table()[0], y=torch.rand(ROWS, 1) * 255)
    return Run(Task(nn.Sequential(mlp(1), nn.Sigmoid()), F.binary_cross_entropy), batches(dataset))


@pytest.mark.parametrize("case", fault)
def test_a_fault_is_foreseen(case):
    make, *mentions = fault[case]
    assert_foreseen(make, "non-finite", *mentions)


@pytest.mark.parametrize("case", healthy)
def test_a_look_alike_trains_on(case):
    assert_trains_on(*healthy[case])


@pytest.mark.parametrize("loss", [F.l1_loss, F.smooth_l1_loss])
def test_a_value_that_leaves_the_weights_finite_is_withdrawn(loss):
    run = on_targets(loss, torch.inf)
    outcome = run.audited()
    assert "warning[non-finite]" in outcome.told_first
    assert (outcome.codes, outcome.error, run.is_finite) == ([], None, True)


def test_a_target_that_torch_accepts_is_confirmed_as_it_would_be_in_the_first_batch():
    assert_confirmed(on_targets(F.binary_cross_entropy_with_logits, 255).audited(), "target-range", "row 37")


def test_nan_in_the_validation_data_is_a_warning():
    outcome = fitted(Evaluated(mlp()), batches(*table()), batches(features(), table()[1]))
    assert (outcome.finding.severity, outcome.finding.stage, outcome.error) == ("warning", "validation", None)


class Scrubber(Callback):
    def on_grad_computed(self, net, **given):
        scrub(net.module_)


@pytest.mark.parametrize(("other", "codes"), [(Scrubber(), []), (GradientNormClipping(1), ["non-finite"])])
def test_skorchs_gradient_callbacks(other, codes):
    callback = callback_for("skorch")
    net = NeuralNetRegressor(mlp(1), batch_size=8, max_epochs=1, train_split=None, verbose=0)
    net.set_params(callbacks=[other, callback])
    assert outcome_of(callback, lambda: net.fit(features(), torch.rand(ROWS, 1))).codes == codes


def test_all_checks_of_a_column_share_one_pass(monkeypatch):
    passes, search_column = [], search._search_column

    def counted(part, column, queries, deadline):
        passes.append((column.name, len(queries)))
        return search_column(part, column, queries, deadline)

    monkeypatch.setattr(search, "_search_column", counted)
    run = on_features(
        lambda m, x: m.net(x[:, 1:]) + m.shops(x[:, 0].long()), 0, net=mlp(inputs=5), shops=nn.Embedding(1, 4)
    )
    run.loader.dataset.tensors[0][:, 0] = 0
    assert run.audited().codes == []
    assert sorted(passes) == [("`TensorDataset.tensors[0]`", 2), ("`TensorDataset.tensors[1]`", 1)]


@pytest.mark.parametrize("options", [{"scan_labels": False}, {"ignore": ["non-finite"]}])
def test_it_can_be_turned_off(options):
    outcome = on_features(lambda m, x: m.net(x)).audited(**options)
    assert "non-finite" not in outcome.told_first
    assert outcome.codes == ["non-finite"] * ("ignore" not in options)  # the row has ruined the weights by the end
