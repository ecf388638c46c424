import copy
import functools
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Callback, Checkpoint
from skorch.dataset import ValidSplit
from support.nets import build, finding_of, report_of
from support.runs import CLASSES, FEATURES, assert_same_weights, mlp, outcome_of, seed, unpickles_nets
from torch import nn

from sanity_callbacks import ConfigError, SanityError, SanityWarning
from sanity_callbacks.config.options import DEFINITIONS
from sanity_callbacks.skorch import SanityCallback, internals


def test_audits_the_first_training_and_validation_batch(X, y, capsys):
    net = build(verbose=1).fit(X, y)
    assert report_of(net).batches == {"train": 1, "validation": 1}
    assert capsys.readouterr().out.count("sanity_callbacks: no findings") == 1
    build(verbose=0).fit(X, y)
    assert capsys.readouterr().out == ""


def test_clone_and_set_params_keep_the_options_as_given(X, y):
    net = build(callbacks=[("sanity", SanityCallback(ignore="Non_Finite"))]).fit(X, y)
    assert dict(clone(net).callbacks)["sanity"].get_params() == dict.fromkeys(DEFINITIONS) | {"ignore": "Non_Finite"}
    assert finding_of(net.set_params(callbacks__sanity__num_classes=7), X, y).code == "num-classes"
    with pytest.raises(ConfigError, match="at least 1"):
        net.set_params(callbacks__sanity__num_classes=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
@unpickles_nets
def test_a_copy_keeps_its_report_and_audits_again(X, y, duplicate):
    net = build().fit(X, y)
    twin = duplicate(net)
    assert report_of(twin) == report_of(net)
    assert finding_of(twin, X, y + 1).code == "label-range"


@unpickles_nets
def test_pickled_in_mid_fit(X, y):
    callbacks = [SanityCallback(batches=-1), Checkpoint(monitor=None, f_pickle="net.pkl")]
    build(callbacks=callbacks).fit(X, y)
    with open("net.pkl", "rb") as file:
        assert clone(pickle.load(file)).fit(X, y).predict(X).shape == y.shape


def test_other_callbacks_never_see_a_shadow(X, y):
    class Inspector(Callback):
        def on_epoch_begin(self, net, **kwargs):
            seen.append({"fit_loop", "get_iterator", "notify"} & set(vars(net)))

    seen = []
    build(callbacks=[Inspector(), SanityCallback()]).fit(X, y)
    assert seen == [set(), set()]


@unpickles_nets
def test_grid_search_in_worker_processes(X, y):
    pipeline = make_pipeline(StandardScaler(), build())
    search = GridSearchCV(pipeline, {"neuralnetclassifier__lr": [0.1, 0.2]}, cv=2, n_jobs=2, error_score="raise")
    assert report_of(search.fit(X, y).best_estimator_[-1]).checks
    with pytest.raises(SanityError, match="label-range") as raised:
        search.fit(X, y + 1)
    assert raised.value.report.findings[0].code == "label-range"


def test_a_partial_fit_loop_is_audited_once(X, y, capsys):
    net = build(verbose=1, train_split=None)
    for _ in range(3):
        net.partial_fit(X, y)
    assert report_of(net).batches == {"train": 1}
    assert capsys.readouterr().out.count("sanity_callbacks") == 1


def test_a_failed_partial_fit_is_audited_again(X, y):
    net = build(train_split=None)
    for _ in range(2):
        with pytest.raises(SanityError):
            net.partial_fit(X, y + 1)
    assert report_of(net.partial_fit(X, y)).findings == []


def test_an_error_in_a_later_step_keeps_its_type(X, y):
    y[30] = 9
    with pytest.raises(IndexError) as raised:
        build(callbacks=[SanityCallback(scan_labels=False)], train_split=ValidSplit(5)).fit(X, y)
    assert raised.value.__notes__[0].startswith("error[label-range]: target contains class 9")


def test_a_new_module_is_audited_again(X, y):
    net = build(nn.Linear, module__in_features=FEATURES, module__out_features=CLASSES).partial_fit(X, y)
    with pytest.raises(SanityError, match="label-range"):
        net.set_params(module__out_features=2).partial_fit(X, y)


def test_two_instances(X, y):
    class Bystander(Callback):
        def on_train_begin(self, net, **kwargs):
            assert clone(net)

    callbacks = [SanityCallback(), SanityCallback(batches=2), Bystander()]
    net = build(callbacks=callbacks).fit(X, y)
    assert [callback.report.batches["train"] for callback in callbacks[:2]] == [1, 2]
    assert finding_of(net, X, y + 1).code == "label-range"


def test_a_custom_train_step(X, y):
    class OwnStep(NeuralNetClassifier):
        def train_step(self, batch, **fit_params):
            self.optimizer_.zero_grad()
            scores = self.infer(batch[0])
            loss = self.get_loss(scores, batch[1])
            loss.backward()
            self.optimizer_.step()
            return {"loss": loss, "y_pred": scores}

    assert report_of(build(kind=OwnStep, criterion=nn.CrossEntropyLoss).fit(X, y)).findings == []
    assert finding_of(build(kind=OwnStep, criterion=nn.CrossEntropyLoss), X, y + 1).code == "label-range"


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(X, y, precision):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from skorch.hf import AccelerateMixin

    class Accelerated(AccelerateMixin, NeuralNetClassifier):
        pass

    def net(**settings):
        seed()
        AcceleratorState._reset_state(True)
        accelerator = Accelerator(cpu=True, mixed_precision=precision)
        return build(kind=Accelerated, criterion=nn.CrossEntropyLoss, accelerator=accelerator, **settings)

    assert_same_weights(net().fit(X, y).module_, net(callbacks=[]).fit(X, y).module_)
    assert finding_of(net(), X, y + 1).code == "label-range"
    if torch.is_autocast_enabled("cpu"):  # an older accelerate leaves it on after any error
        torch.set_autocast_enabled("cpu", False)
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


@pytest.mark.parametrize("last", [nn.Identity(), nn.LogSoftmax(-1)])
def test_the_default_criterion_takes_a_log(X, y, last):
    finding = finding_of(build(nn.Sequential(mlp(), last), criterion=nn.NLLLoss), X, y)
    assert finding.code == "wrong-activation"
    assert "criterion=nn.CrossEntropyLoss" in finding.help and "nn.Softmax(dim=-1)" in finding.help
    build(nn.Sequential(mlp(), last), criterion=nn.CrossEntropyLoss).fit(X, y)
    build(nn.Sequential(mlp(), last, nn.Softmax(dim=-1)), criterion=nn.NLLLoss).fit(X, y)


def test_independent_scores_into_the_default_criterion(X, y):
    with pytest.warns(SanityWarning, match=r"nn.Softmax\(dim=-1\)` in place of the `torch.sigmoid`"):
        build(nn.Sequential(mlp(), nn.Sigmoid()), criterion=nn.NLLLoss).fit(X, y)
    build(nn.Sequential(mlp(), nn.Softmax(dim=-1)), criterion=nn.NLLLoss).fit(X, y)


def test_a_series_against_a_column_of_predictions(X):
    y = pd.Series(X[:, 0])
    assert finding_of(build(mlp(1), NeuralNetRegressor), X, y).help == "fit on `y.to_numpy().reshape(-1, 1)`"
    assert report_of(build(mlp(1), NeuralNetRegressor).fit(X, y.to_numpy().reshape(-1, 1))).findings == []


def test_a_pipeline_step_upcasts(y):
    X, encoder = (y[:, None] + np.arange(48)[:, None] // 24 * 2), OneHotEncoder(sparse_output=False)
    assert "FunctionTransformer" in finding_of(make_pipeline(encoder, build()), X, y).help
    make_pipeline(encoder, FunctionTransformer(np.asarray, kw_args={"dtype": np.float32}), build()).fit(X, y)


def test_get_loss_sees_the_batch_as_it_was_loaded(X, y, device):
    class Weighted(NeuralNet):
        moves = False

        def get_loss(self, y_pred, y_true, X=None, training=False):
            weights = X[:, 0].to(self.device) if self.moves else X[:, 0]
            return (super().get_loss(y_pred, y_true) * weights.abs()).mean()

    net = build(kind=Weighted, criterion=nn.CrossEntropyLoss(reduction="none"), device=device)
    finding = finding_of(net, X, y)
    assert (finding.code, ".to(self.device)" in finding.help) == ("input-device", True)
    Weighted.moves = True
    assert torch.isfinite(torch.tensor(net.fit(X, y).history[-1, "train_loss"]))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_net_may_name_its_own_modules(X, y, enabled):
    class TwoParts(NeuralNetClassifier):
        def initialize_module(self):
            self.encoder_, self.head_ = mlp(FEATURES), mlp()
            return self

        def infer(self, x):
            return self.head_(self.encoder_(x))

    callbacks = [("sanity", SanityCallback(enabled=enabled))]
    net = build(kind=TwoParts, criterion=nn.CrossEntropyLoss, callbacks=callbacks).fit(X, y)
    assert bool(report_of(net).checks) == enabled


def test_a_summary_that_cannot_be_printed_ends_no_fit(X, y):
    def sink(line):
        if line.startswith("sanity"):
            raise UnicodeEncodeError("cp1252", line, 0, 1, "no such character")

    assert report_of(build(verbose=1, callbacks__print_log__sink=sink).fit(X, y)).checks


def test_a_hook_may_be_a_partial(X, y):
    other = Callback()
    other.on_batch_begin = functools.partial(lambda seen, net, **kwargs: None, [])
    y[37], callback = 9, SanityCallback()
    outcome = outcome_of(callback, lambda: build(callbacks=[other, callback], train_split=None).fit(X, y))
    assert "`on_batch_begin` may rewrite the batch" in outcome.told_first and outcome.error


def test_skorchs_internals_are_where_we_read_them(X, y):
    def error_of(net, X, y):
        with pytest.raises((TypeError, ValueError, AttributeError)) as raised:
            net.set_params(callbacks=[]).fit(X, y)
        return internals.framework_state(raised.value)

    net = build().fit(X, y)
    assert (list(internals.modules(net)), list(internals.criteria(net))) == (["module_"], ["criterion_"])
    assert internals.optimizers(net) == [net.optimizer_]
    assert list(error_of(build(), {"rows": X}, y).keywords) == ["rows"], "`infer` has renamed `x` or `x_dict`"
    assert error_of(build(), X, y + 0.5).is_checking_data, "`get_split_datasets` has been renamed"
    binary = error_of(build(mlp(2), NeuralNetBinaryClassifier), X, (y % 2).astype("float32"))
    assert binary.needs_one_score and binary.output is not None, "`infer` has renamed `y_infer`"


def test_a_spy_in_the_optimizers_place(X, y):
    class Spied(NeuralNetClassifier):
        def initialize_optimizer(self):
            real = super().initialize_optimizer().optimizer_
            self.optimizer_ = mock.Mock(step=mock.Mock(wraps=real.step), zero_grad=real.zero_grad)
            return self

    report = report_of(build(kind=Spied, criterion=nn.CrossEntropyLoss).fit(X, y))
    assert (report.codes, report.skipped) == ([], [])


def test_the_audit_takes_no_tick_from_a_scripted_clock(X, y):
    with mock.patch("time.perf_counter", side_effect=AssertionError):
        assert report_of(build().fit(X, y)).scanned_rows


def test_labels_in_a_table_that_has_no_astype(X, y):
    class Labels:
        columns = ("label",)

        def __len__(self):
            return len(y)

        def __getitem__(self, row):
            return y[row]

    net = build(kind=NeuralNet, criterion=nn.CrossEntropyLoss, train_split=None)
    assert report_of(net.fit(X, Labels())).codes == []
