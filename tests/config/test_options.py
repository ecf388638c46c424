import pytest
from support.runs import callback_for, mlp, table

from sanity_callbacks import ConfigError, audit


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ignore": ["lable-range"]}, "did you mean 'label-range'"),
        ({"ignore": 3}, "a rule code or a list"),
        ({"num_classes": 0}, "'num_classes' must be at least 1"),
        ({"num_classes": True}, "whole number"),
        ({"num_classes": 2.5}, "whole number"),
        ({"fail_on": "warn"}, "did you mean 'warning'"),
        ({"batches": 0}, "-1 for every batch"),
        ({"target": "a..b"}, "dotted path"),
        ({"enabled": "no"}, "true or false"),
        ({"report_path": ""}, "path"),
    ],
)
def test_a_wrong_option(framework, options, text):
    with pytest.raises(ConfigError, match=text):
        callback_for(framework, **options)
    with pytest.raises(ConfigError, match=text):
        audit(mlp(), **options)


def test_a_wrong_call(framework):
    with pytest.raises(TypeError, match="did you mean 'num_classes'"):
        callback_for(framework, num_class=3)
    with pytest.raises(TypeError, match="the model"):
        audit(table())
