import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, LabelEncoder, OneHotEncoder, StandardScaler
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Callback, Checkpoint
from skorch.dataset import ValidSplit
from support import CLASSES, FEATURES, Net, assert_same_weights, mlp, seed, table, unpickles_nets
from torch import nn

from sanity_callbacks import ConfigError, SanityError, SanityWarning
from sanity_callbacks.options import DEFINITIONS
from sanity_callbacks.skorch import SanityCallback


@pytest.fixture
def X():
    return table()[0].numpy()


@pytest.fixture
def y():
    return table()[1].numpy()


def build(module=None, kind=NeuralNetClassifier, **settings):
    defaults = {"max_epochs": 2, "batch_size": 8, "verbose": 0, "callbacks": [("sanity", SanityCallback())]}
    if kind is NeuralNetClassifier:
        defaults["criterion"] = nn.CrossEntropyLoss
    return kind(module or mlp(), **defaults | settings)


def report_of(net):
    return dict(net.callbacks_)["sanity"].report


def finding_of(net, X, y):
    with pytest.raises(SanityError) as raised:
        net.fit(X, y)
    (finding,) = raised.value.report.findings
    assert finding.file == __file__
    return finding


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


def test_an_error_in_a_later_step_is_torchs_alone(X, y):
    y[30] = 9
    with pytest.raises(IndexError) as raised:
        build(callbacks=[SanityCallback(scan_labels=False)], train_split=ValidSplit(5)).fit(X, y)
    assert not hasattr(raised.value, "__notes__")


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


@pytest.mark.parametrize("last", [nn.Identity(), nn.LogSoftmax(-1)])
def test_the_default_criterion_takes_a_log(X, y, last):
    finding = finding_of(build(nn.Sequential(mlp(), last), criterion=nn.NLLLoss), X, y)
    assert finding.code == "wrong-activation"
    assert "criterion=nn.CrossEntropyLoss" in finding.help and "nn.Softmax(dim=-1)" in finding.help
    build(nn.Sequential(mlp(), last), criterion=nn.CrossEntropyLoss).fit(X, y)
    build(nn.Sequential(mlp(), last, nn.Softmax(dim=-1)), criterion=nn.NLLLoss).fit(X, y)


NAMES = np.array(["ash", "birch", "cedar", "fir"])


@pytest.mark.parametrize(
    ("spoil", "code", "advice", "mend"),
    [
        (lambda y: np.eye(CLASSES)[y], "one-hot-target", "y.argmax(1)", lambda y: y.argmax(1)),
        (lambda y: NAMES[y], "target-dtype", "LabelEncoder", LabelEncoder().fit_transform),
        (lambda y: NAMES[y].tolist(), "target-dtype", "LabelEncoder", LabelEncoder().fit_transform),
        (lambda y: pd.Series(NAMES[y]), "target-dtype", "LabelEncoder", LabelEncoder().fit_transform),
        (lambda y: y.astype(object), "target-dtype", "astype(np.int64)", lambda y: y.astype(np.int64)),
        (lambda y: np.where(y == 3, np.nan, y), "non-finite", "nan_to_num", lambda y: np.nan_to_num(y).astype(int)),
    ],
)
def test_y_that_fails_before_any_batch(X, y, spoil, code, advice, mend):
    finding = finding_of(build(), X, spoil(y))
    assert (finding.code, advice in finding.help) == (code, True)
    build().fit(X, mend(spoil(y)))


def test_independent_scores_into_the_default_criterion(X, y):
    with pytest.warns(SanityWarning, match=r"nn.Softmax\(dim=-1\)` in place of the `torch.sigmoid`"):
        build(nn.Sequential(mlp(), nn.Sigmoid()), criterion=nn.NLLLoss).fit(X, y)
    build(nn.Sequential(mlp(), nn.Softmax(dim=-1)), criterion=nn.NLLLoss).fit(X, y)


def test_y_as_a_list_or_missing(X, y):
    assert finding_of(build(), X, y.tolist()).help == "fit on `np.asarray(y)`"
    build().fit(X, np.asarray(y.tolist()))
    assert "net.fit(X, y)" in finding_of(build(kind=NeuralNet, criterion=nn.CrossEntropyLoss), X, None).help


def test_fractional_y(X, y):
    measured = (y + 0.5).astype(np.float32)
    assert "NeuralNetRegressor" in finding_of(build(), X, measured).help
    build(mlp(1), NeuralNetRegressor).fit(X, measured[:, None])


def test_several_labels_a_row(X, y):
    hot = (np.eye(CLASSES)[y] + np.eye(CLASSES)[(y + 1) % CLASSES]).astype(np.float32)
    assert "stratified=False" in finding_of(build(criterion=nn.BCEWithLogitsLoss), X, hot).help
    build(criterion=nn.BCEWithLogitsLoss, train_split=ValidSplit(5, stratified=False)).fit(X, hot)


def test_binary_classifier(X, y):
    y = (y % 2).astype(np.float32)
    assert "y.squeeze(1)" in finding_of(build(mlp(1), NeuralNetBinaryClassifier), X, y[:, None]).help
    assert "1 output" in finding_of(build(mlp(2), NeuralNetBinaryClassifier), X, y).help
    build(mlp(1), NeuralNetBinaryClassifier).fit(X, y)


def test_a_tuple_into_the_default_criterion(X, y):
    module = Net(lambda m, x: (m.head(x).softmax(1), x), head=mlp())
    assert finding_of(build(module, criterion=nn.NLLLoss), X, y).code == "prediction-dtype"


def test_a_data_frame_as_the_target(X, y):
    classes, measurements = pd.DataFrame({"kind": y}), pd.DataFrame(X[:, :CLASSES])
    for kind, frame in ((NeuralNetClassifier, classes), (NeuralNetRegressor, measurements)):
        finding = finding_of(build(kind=kind), X, frame)
        assert finding.code == "target-dtype"
        assert "`y.to_numpy()`, or on `y[column]`" in finding.help
    assert report_of(build().fit(X, classes["kind"])).findings == []
    assert report_of(build(kind=NeuralNetRegressor).fit(X, measurements.to_numpy())).findings == []


def test_a_series_against_a_column_of_predictions(X):
    y = pd.Series(X[:, 0])
    assert finding_of(build(mlp(1), NeuralNetRegressor), X, y).help == "fit on `y.to_numpy().reshape(-1, 1)`"
    assert report_of(build(mlp(1), NeuralNetRegressor).fit(X, y.to_numpy().reshape(-1, 1))).findings == []


def test_columns_and_keys_become_keywords(X, y):
    frame = pd.DataFrame(X, columns=list("abcdef"))
    finding = finding_of(build(), frame, y)
    assert (finding.code, finding.help) == ("forward-arguments", "fit on `X.to_numpy(np.float32)`")
    build().fit(frame.to_numpy(np.float32), y)
    assert "after the keys" in finding_of(build(), {"rows": X}, y).help
    build().fit({"input": X}, y)


def test_objects_in_x(X, y):
    assert "X.astype(np.float32)" in finding_of(build(), X.astype(object), y).help
    build().fit(X.astype(object).astype(np.float32), y)


def test_a_pipeline_step_upcasts(y):
    X, encoder = (y[:, None] + np.arange(48)[:, None] // 24 * 2), OneHotEncoder(sparse_output=False)
    assert "FunctionTransformer" in finding_of(make_pipeline(encoder, build()), X, y).help
    make_pipeline(encoder, FunctionTransformer(lambda X: X.astype(np.float32)), build()).fit(X, y)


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
