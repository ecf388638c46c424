import functools
import inspect
import pickle
import sys
import threading

import pytest
import torch
from support.runs import assert_nothing_left
from torch import nn

from sanity_callbacks import audit
from sanity_callbacks.introspect.patches import Patch, Patches


class Greeter:
    def greet(self):
        return "hello"


def adding(word):
    return lambda greet, *args: f"{greet(*args)} {word}"


@pytest.mark.parametrize("on_the_class", [False, True])
@pytest.mark.parametrize("first_out", [0, 1])
def test_patches_come_and_go_in_any_order(on_the_class, first_out):
    greeter, original = Greeter(), Greeter.greet
    patches = [Patch(Greeter if on_the_class else greeter, "greet", adding(word)) for word in "ab"]
    for patch in (*patches, *patches):
        patch.install()
    assert greeter.greet() == "hello a b"
    patches.pop(first_out).remove()
    assert greeter.greet() == f"hello {'ba'[first_out]}"
    patches.pop().remove()
    assert (vars(greeter), Greeter.greet) == ({}, original)


def test_somebody_elses_wrapper_stays_and_ours_goes_idle():
    greeter = Greeter()
    with Patches() as patches:
        patches.add(greeter, "greet", adding("ours"))
        greeter.greet = functools.partial(adding("theirs"), greeter.greet)
    assert greeter.greet() == "hello theirs"


def test_a_pickle_of_a_patched_object_holds_no_patch():
    greeter = Greeter()
    with Patches() as patches:
        patches.add(greeter, "greet", adding("ours"))
        stored = pickle.dumps(greeter)
    assert b"sanity" not in stored and pickle.loads(stored).greet() == "hello"


@pytest.mark.parametrize("calls_later", range(0, 120, 7))
def test_an_interrupt_as_the_audit_begins_leaves_nothing(calls_later):
    original, countdown = nn.MultiheadAttention.forward, iter(range(calls_later, -1, -1))

    def interrupt(frame, event, argument):
        is_open_to_signals = event != "c_call"  # Python handles none between a `with` block and its lock's release
        # Python drops what is raised as it closes a generator, or in a weak reference's callback.
        is_swallowed = frame.f_code.co_flags & inspect.CO_GENERATOR or "_dynamo" in frame.f_code.co_filename
        if (
            is_open_to_signals
            and not is_swallowed
            and nn.MultiheadAttention.forward is not original
            and next(countdown) == 0
        ):
            sys.setprofile(None)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        with audit(nn.Identity()):
            for _ in range(99):
                abs(1)
    assert_nothing_left()


def test_eager_audits_that_overlap_in_threads_leave_compilation_on():
    def overlap():
        with audit(nn.Identity(), eager_audit=True):
            second_in.set(), first_out.wait(10)

    second_in, first_out, thread, graphs = threading.Event(), threading.Event(), threading.Thread(target=overlap), []
    with audit(nn.Identity(), eager_audit=True):
        thread.start(), second_in.wait(10)
    first_out.set(), thread.join()
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(1))
    assert len(graphs) == 1
