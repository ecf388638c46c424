import logging

import pytest

from sanity_callbacks.introspect.best_effort import STRICT_VARIABLE, best_effort


@best_effort("fallback")
def lookup():
    return {}["a patient's name"]


def test_it_raises_in_the_tests():
    with pytest.raises(KeyError):
        lookup()


def test_elsewhere_it_logs_the_type_alone(monkeypatch, caplog):
    monkeypatch.delenv(STRICT_VARIABLE)
    with caplog.at_level(logging.DEBUG, "sanity_callbacks"):
        assert lookup() == "fallback"
    assert caplog.messages == ["lookup raised KeyError"]
