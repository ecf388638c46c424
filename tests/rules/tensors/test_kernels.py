import pytest
import torch
import torch.nn.functional as F
from support.asserting import CALLS, moved, rand
from support.runs import audited_block, synchronize, tiny_transformer

from sanity_callbacks import SanityError


def grouped(offsets):
    return torch._grouped_mm(rand(8, 16).bfloat16(), rand(2, 16, 16).bfloat16(), moved(offsets).int())


REFUSED = {name: (entry.code, entry.call) for name, entry in CALLS.items()} | {
    "falling offsets": ("index-range", lambda: F.embedding_bag(moved([0, 1, 2]), rand(4, 2), moved([0, 2, 1]))),
    "negative repeats": ("index-range", lambda: rand(2).repeat_interleave(moved([4, -1]), output_size=3)),
    "segments": ("index-range", lambda: torch.segment_reduce(rand(4), "sum", lengths=moved([3, 3]), unsafe=True)),
    "groups": ("index-range", lambda: grouped([4, 9])),
    "edited through a view": ("index-range", lambda: rand(3)[_spoilt(rand(3).argsort())]),
    "shifted past the end": ("index-range", lambda: rand(3)[rand(3).argsort() + 1]),
    "sorted along another dimension": ("index-range", lambda: rand(2)[rand(2, 5).argsort(1)]),
}
ACCEPTED = {
    "many one-element tensors": lambda: rand(100, 5)[[torch.tensor([50 + row]) for row in range(32)]],
    "a nested list of booleans": lambda: rand(1, 2, 9)[[[True, False]], [8]],
    "negative ids in a list": lambda: rand(4, 5)[:, [-5, 4]],
    "enough values to scatter": lambda: rand(4, 2).masked_scatter(moved([[True], [False], [True], [False]]), rand(4)),
    "a weight of zero": lambda: torch.multinomial(moved([[0.0, 3.0]]), 1),
    "one count for all": lambda: rand(3).repeat_interleave(moved([2]), output_size=6),
    "an empty last bag": lambda: F.embedding_bag(moved([0, 1]), rand(4, 2), moved([0, 2])),
    "segments": lambda: torch.segment_reduce(rand(4), "sum", lengths=moved([1, 3])),
    "unpooling": lambda: F.max_unpool2d(rand(1, 1, 1, 2), moved([[[[0, 7]]]]), 2),
    "a plain probability": lambda: (rand(3) + 5).bernoulli_(0.5),
}


def _spoilt(ids):
    sibling = ids[:]
    ids[:1].fill_(9)
    return sibling


@pytest.mark.parametrize("name", REFUSED)
def test_named_before_the_kernel(name, sim):
    (code, call), before = REFUSED[name], sim.asserts
    outcome = audited_block(call)
    assert (outcome.codes, type(outcome.error), outcome.error.__cause__) == ([code], SanityError, None)
    assert sim.asserts == before


@pytest.mark.parametrize("name", ACCEPTED)
def test_valid_calls_pass(name, device):
    outcome = audited_block(ACCEPTED[name])
    synchronize()
    assert (outcome.codes, outcome.error) == ([], None)


@pytest.mark.parametrize("experts", ["eager", "batched_mm"])
def test_a_mixture_of_experts_is_not_read_back(sim, experts):
    sizes = {"num_hidden_layers": 24, "intermediate_size": 8, "num_key_value_heads": 1, "num_local_experts": 8}
    model = tiny_transformer("MixtralForCausalLM", experts_implementation=experts, attn_implementation="eager", **sizes)
    model, ids = model.to("sim:0"), moved(torch.randint(50, (2, 8)))

    def step():
        model(input_ids=ids, labels=ids)

    start = sim.host_reads
    step()
    plain = sim.host_reads - start
    outcome = audited_block(step, model)
    assert (outcome.codes, outcome.error) == ([], None)
    assert sim.host_reads - start - 2 * plain <= 10


def test_an_expanded_index_is_not_copied_out(sim):
    ids, messages = moved(torch.randint(100, (4000,))), rand(4000, 256).bfloat16()
    sums = messages.new_zeros(100, 256)
    with torch.profiler.profile(profile_memory=True) as profile:
        audited_block(lambda: sums.scatter_add_(0, ids[:, None].expand_as(messages), messages))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < messages.nbytes
