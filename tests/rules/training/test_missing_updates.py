import pytest
import torch
import torch.nn.functional as F
from support.runs import BATCH, Job, Task, audited, audited_block, fitted, loader, mlp, python, script, table
from support.updating import remarks_of, sgd, update, watched
from torch.optim.lr_scheduler import LambdaLR

from sanity_callbacks.report.summary_line import summary
from sanity_callbacks.update.audit import MOST_BATCHES

NOT_SEEN = "sanity_callbacks: no update seen"


def looping(step, rows=48, epochs=1, after_epoch=None, optimizer=sgd):
    """`step(model, optimizer, loss, index)`"""

    def train():
        model, batches = mlp(), loader(*table(rows))
        stepper = optimizer(model)
        for _ in range(epochs):
            for index, (x, y) in enumerate(batches):
                step(model, stepper, F.cross_entropy(model(x), y), index)
            if after_epoch:
                after_epoch(stepper)

    return watched(train)


def summary_of(outcome):
    return str(outcome.report).splitlines()[-1]


@pytest.mark.parametrize("rows", [48, BATCH * (MOST_BATCHES + 5)])
def test_no_backward(rows):
    outcome = looping(lambda model, optimizer, loss, index: optimizer.step(), rows)
    assert outcome.codes == ["no-update"] and "`backward` is never called" in outcome.finding.message
    assert len(outcome.warned) == 1


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("rows", [48, BATCH * (MOST_BATCHES + 5)])
def test_no_step(rows, to_none):
    outcome = looping(lambda model, optimizer, loss, index: (optimizer.zero_grad(to_none), loss.backward()), rows)
    assert outcome.codes == ["no-update"] and "`optimizer.step()`" in outcome.finding.help


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_no_loss_returned(precision):
    outcome = fitted(
        Task(mlp(), lambda out, y: F.cross_entropy(out, y) and None), loader(*table()), precision=precision
    )
    assert outcome.codes == ["no-update"] and "returns none" in outcome.finding.message


def test_the_first_batches_are_skipped_on_purpose():
    class Skipping(Task):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return loss if index > 3 else None

    outcome = fitted(Skipping(mlp()), loader(*table()))
    assert (outcome.codes, outcome.skipped) == ([], "")


def test_manual_optimization_returns_no_loss():
    class Manual(Task):
        def training_step(self, batch, index):
            update(self.optimizers(), super().training_step(batch, index))

    task = Manual(mlp())
    task.automatic_optimization = False
    assert summary_of(fitted(task, loader(*table()))).startswith("sanity_callbacks: no findings")


def by_hand(model, optimizer, loss, index):
    optimizer.zero_grad()
    loss.backward()
    for weight in model.parameters():
        weight.data -= 0.05 * weight.grad


def accumulating_for_ever(model, optimizer, loss, index):
    loss.backward()


def fisher_information(model, optimizer, loss, index):
    optimizer.zero_grad()
    loss.backward()
    return [weight.grad**2 for weight in model.parameters()]


def overflowing(model, optimizer, loss, index):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer.zero_grad()
    scaler.scale(loss * 1e9).backward()
    scaler.step(optimizer)


@pytest.mark.parametrize("step", [by_hand, accumulating_for_ever, fisher_information, overflowing])
def test_where_nothing_is_proved_the_summary_says_so_first(step):
    outcome = looping(step)
    assert outcome.codes == [] and summary(outcome.report).startswith(NOT_SEEN)


def test_passes_that_only_warm_up():
    def step(model, optimizer, loss, index):
        optimizer.zero_grad()
        loss.backward()
        if index > 3:
            optimizer.step()

    outcome = looping(step)
    assert (outcome.codes, outcome.skipped) == ([], "")


def test_a_block_need_not_train():
    model, (x, y) = mlp(), table()
    optimizer = sgd(model)
    outcome = audited_block(lambda: [(F.cross_entropy(model(x), y), optimizer.step()) for _ in range(3)], model)
    assert (outcome.codes, outcome.skipped) == ([], "")


def updating(model, optimizer, loss, index):
    update(optimizer, loss)


def warming_up(model):
    optimizer = sgd(model)
    optimizer.scheduler = LambdaLR(optimizer, lambda steps: steps / 10)
    return optimizer


@pytest.mark.parametrize("rows", [48, BATCH * (MOST_BATCHES + 5)])
@pytest.mark.parametrize(
    ("optimizer", "advice"), [(lambda model: sgd(model, lr=0), "above 0"), (warming_up, "`scheduler.step()`")]
)
def test_a_rate_that_never_leaves_zero(optimizer, advice, rows):
    outcome = looping(updating, rows, optimizer=optimizer)
    assert (outcome.codes, outcome.skipped) == (["no-update"], "") and advice in outcome.finding.help


@pytest.mark.parametrize("rows", [48, BATCH * (MOST_BATCHES + 5)])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_warm_up_by_epoch(epochs, rows):
    outcome = looping(updating, rows, epochs, lambda optimizer: optimizer.scheduler.step(), warming_up)
    assert outcome.codes == [] and summary_of(outcome).startswith(NOT_SEEN) is (epochs == 1)


def test_a_run_that_is_cut_short_in_its_warm_up():
    class Warming(Task):
        def configure_optimizers(self):
            optimizer = warming_up(self)
            return [optimizer], [optimizer.scheduler]

    outcome = fitted(Warming(mlp()), loader(*table()), max_steps=3)
    assert outcome.codes == [] and "rate was 0" in outcome.skipped


def test_the_trainers_own_warm_up():
    pytest.importorskip("transformers")
    outcome = audited(Job(mlp(), *table(), training={"warmup_steps": 100}), "transformers")
    assert (outcome.codes, outcome.skipped) == ([], "")


@pytest.mark.parametrize("period", [4, 1000])
def test_an_optimizer_that_never_steps_beside_another(period):
    def train():
        maker, critic = mlp(6), mlp(1)
        for_maker, for_critic = sgd(maker), sgd(critic)
        for index, (x, _) in enumerate(loader(*table()), 1):
            update(for_critic, critic(maker(x)).mean() - critic(x).mean())
            if index % period == 0:
                update(for_maker, -critic(maker(x)).mean())

    outcome = watched(train)
    assert outcome.codes == []
    assert ["`maker`" in remark.message for remark in outcome.report.remarks] == [True] * (period > 6)
    assert set(remarks_of(outcome)) <= {"no-update"}


LOOP = """
    import torch
    net = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    {before}
    for epoch in range(30):
        for x, y in torch.utils.data.DataLoader([(torch.randn(4), row % 3) for row in range(32)], 8):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(net(x), y)
            {update}
        {after}
"""
WHOLE, WARM_UP = "loss.backward(); optimizer.step()", "rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n)"


@pytest.mark.parametrize(
    ("before", "update", "after", "code"),
    [
        ("", "loss.backward()", "", 1),
        ("", "optimizer.step()", "", 1),
        (WARM_UP, WHOLE, "", 1),
        (WARM_UP, WHOLE, "rate.step()", 0),
    ],
)
def test_check(before, update, after, code):
    done = python("-m", "sanity_callbacks", "check", script(LOOP.format(before=before, update=update, after=after)))
    assert (done.returncode, "[no-update]" in done.stdout) == (code, bool(code)), done.stdout


def test_check_on_a_long_epoch_whose_scheduler_is_never_stepped():
    text = LOOP.format(before=WARM_UP, update=WHOLE, after="{}").replace("range(32)", "range(800)")
    done = [python("-m", "sanity_callbacks", "check", script(text.format(after))) for after in ("", "rate.step()")]
    assert [run.returncode for run in done] == [1, 0], [run.stdout for run in done]


def test_check_on_a_loop_with_neither_half():
    done = python("-m", "sanity_callbacks", "check", script(LOOP.format(before="", update="", after="")))
    assert done.returncode == 2 and "never backpropagates" in done.stdout, done.stdout


@pytest.mark.parametrize("optimizer", [sgd, warming_up])
@pytest.mark.parametrize("window", [32, 64])
def test_an_update_after_the_wait_takes_the_entry_back(window, optimizer):
    def step(model, optimizer, loss, index):
        loss.backward()
        if index % window == window - 1:
            optimizer.step()
            optimizer.zero_grad()
            getattr(optimizer, "scheduler", optimizer).step()

    outcome = looping(step, BATCH * 130, optimizer=optimizer)
    assert summary_of(outcome).startswith("sanity_callbacks: no findings")


def test_a_rate_that_is_warmed_up_by_hand_from_zero():
    def train():
        model = mlp()
        optimizer = sgd(model, lr=0)
        for epoch in range(1):
            optimizer.param_groups[0]["lr"] = 0.01 * epoch
            for x, y in loader(*table()):
                update(optimizer, F.cross_entropy(model(x), y))

    assert watched(train).codes == []


@pytest.mark.parametrize("period", [1, 2])
@pytest.mark.parametrize("forgotten", ["maker", "critic", "both steps"])
def test_one_of_two_networks_has_no_backward(forgotten, period):
    def train():
        maker, critic = mlp(6), mlp(1)
        for_maker, for_critic = sgd(maker), sgd(critic)

        def turn(name, optimizer, loss):
            optimizer.zero_grad()
            if name != forgotten:
                loss.backward()
            if forgotten != "both steps":
                optimizer.step()

        for index, (x, _) in enumerate(loader(*table(64)), 1):
            turn("critic", for_critic, critic(maker(x).detach()).mean() - critic(x).mean())
            if index % period == 0:
                turn("maker", for_maker, -critic(maker(x)).mean())

    outcome = watched(train)
    assert outcome.codes == ["no-update"]
    assert ("no optimizer steps" if forgotten == "both steps" else f"`{forgotten}` steps") in outcome.finding.message


def test_the_first_gradients_are_zero():
    outcome = looping(lambda model, optimizer, loss, index: update(optimizer, loss * (index > 3)))
    assert summary_of(outcome).startswith("sanity_callbacks: no findings")
    assert summary_of(looping(lambda model, optimizer, loss, index: update(optimizer, loss * 0))).startswith(NOT_SEEN)


@pytest.mark.parametrize("warms_up", [False, True])
def test_an_optimizer_that_is_built_with_a_rate_of_zero_under_lightning(warms_up):
    class Still(Task):
        def configure_optimizers(self):
            return sgd(self, lr=0.0)

        def on_train_epoch_start(self):
            if warms_up:
                self.optimizers().param_groups[0]["lr"] = 0.1 * self.current_epoch

    assert fitted(Still(mlp()), loader(*table())).codes == ["no-update"] * (not warms_up)


def test_a_rate_of_zero_costs_few_reads(sim):
    model, batches, before = mlp().to("sim:0"), loader(*table(BATCH * 60)), sim.host_reads
    optimizer = warming_up(model)
    watched(lambda: [update(optimizer, F.cross_entropy(model(x.to("sim:0")), y.to("sim:0"))) for x, y in batches])
    assert sim.host_reads - before < 10
