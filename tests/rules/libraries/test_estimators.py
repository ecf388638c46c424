import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import LabelEncoder
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.dataset import ValidSplit
from support.nets import build, finding_of, report_of
from support.runs import CLASSES, Net, mlp
from torch import nn

from sanity_callbacks import SanityError

NAMES = np.array(["ash", "birch", "cedar", "fir"])


@pytest.mark.parametrize(
    ("spoil", "code", "advice", "mend"),
    [
        (lambda y: np.eye(CLASSES)[y], "one-hot-target", "y.argmax(1)", lambda y: y.argmax(1)),
        (lambda y: NAMES[y], "target-dtype", "LabelEncoder", LabelEncoder().fit_transform),
        (lambda y: NAMES[y].tolist(), "target-dtype", "LabelEncoder", LabelEncoder().fit_transform),
        (lambda y: pd.Series(NAMES[y]), "target-dtype", "LabelEncoder", LabelEncoder().fit_transform),
        (lambda y: y.astype(object), "target-dtype", "astype(np.int64)", lambda y: y.astype(np.int64)),
        (lambda y: np.where(y == 3, np.nan, y), "non-finite", "drop the rows", lambda y: np.nan_to_num(y).astype(int)),
    ],
)
def test_y_that_fails_before_any_batch(X, y, spoil, code, advice, mend):
    finding = finding_of(build(), X, spoil(y))
    assert (finding.code, advice in finding.help) == (code, True)
    build().fit(X, mend(spoil(y)))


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


def with_entry(table, row, column, value):
    table.iloc[row, column] = value
    return table


@pytest.mark.parametrize(
    ("spoil", "fact", "place"),
    [
        (lambda X: with_entry(X.convert_dtypes(), 3, 1, pd.NA).to_numpy(), "missing values", "row 3, column 1"),
        (lambda X: with_entry(X.convert_dtypes(), 40, 1, pd.NA), "missing values", "row 40, column `b`"),
        (lambda X: with_entry(X.astype(object), 5, 2, None).to_numpy(), "missing values", "row 5, column 2"),
        (lambda X: X.assign(c=NAMES.repeat(12)), "strings", "column `c`"),
        (lambda X: X.assign(d=pd.Categorical(NAMES.repeat(12))), "strings", "column `d`"),
        (lambda X: X.assign(e=pd.Timestamp("2020-01-01")), "Python objects", "column `e`"),
        (lambda X: X.astype({"f": "Float32"}), "dtype Float32", "column `f`"),
    ],
)
def test_the_column_that_holds_no_number_is_named(X, y, spoil, fact, place):
    net = build()
    with pytest.raises((SanityError, TypeError, NotImplementedError, KeyError)):
        net.fit(spoil(pd.DataFrame(X, columns=list("abcdef"))), y)
    (finding,) = report_of(net).findings
    assert (finding.code, fact in finding.message, place in str(finding)) == ("input-dtype", True, True), finding


def test_a_missing_label_is_no_string(X, y):
    labels = y.astype(object)
    labels[7] = pd.NA
    finding = finding_of(build(train_split=None), X, labels)
    assert "missing values" in finding.message and "row 7" in str(finding)


def test_a_stored_nan_is_given_with_its_column(X, y):
    X[37, 4] = np.nan
    assert "row 37 of `X`, in column 4" in str(finding_of(build(), X, y))
