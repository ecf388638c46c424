import copy

import torch
from support.conformance import TestConformance as TestConformance
from support.conformance import fault, healthy
from support.jobs import feeding, with_model
from support.runs import ACCELERATOR, FEATURES, Job, Net, assert_unchanged, mlp, table
from torch import nn


@fault("unregistered-module", "nn.ModuleList", "self.stages[0]", foreseeable=True)
def layers_in_a_list_on_a_device(mend):
    stages = [nn.Linear(FEATURES, FEATURES)]
    model = Net(lambda m, x: m.head(m.stages[0](x)), head=mlp(), stages=nn.ModuleList(stages) if mend else stages)
    return feeding(model, table()[0])


@fault("unregistered-module", "requires_grad_(False)", "self.stages[0]", severity="warning")
def trainable_layer_in_a_list(mend):
    stages = [nn.Linear(FEATURES, FEATURES).requires_grad_(not mend)]
    return Job(Net(lambda m, x: m.head(m.stages[0](x)), head=mlp(), stages=stages), *table(), device="cpu")


@fault("unregistered-module", "nn.ParameterList", "self.gains[0]", severity="warning")
def parameter_in_a_list(mend):
    gains = [nn.Parameter(torch.ones(FEATURES))]
    model = Net(lambda m, x: m.head(x * m.gains[0]), head=mlp(), gains=nn.ParameterList(gains) if mend else gains)
    return Job(model, *table(), device="cpu")


@fault("unregistered-module", "nn.Parameter(data.to(...))", "self.gain", "copy", severity="warning")
def parameter_cast_after_it_was_made(mend):
    data = torch.ones(FEATURES, dtype=torch.float64)
    gain = nn.Parameter(data.to(torch.float32)) if mend else nn.Parameter(data).to(torch.float32)
    return Job(Net(lambda m, x: m.head(x * m.gain), head=mlp(), gain=gain), *table(), device="cpu")


@fault("unregistered-module", "nn.Parameter(data.to(...))", "self.gain", severity="warning", needs_device=True)
def parameter_moved_after_it_was_made(mend):
    data = torch.ones(FEATURES)
    gain = nn.Parameter(data.to(ACCELERATOR)) if mend else nn.Parameter(data).to(ACCELERATOR)
    return feeding(Net(lambda m, x: m.head(x * m.gain), head=mlp(), gain=gain), table()[0])


@fault("unregistered-module", "build the layer once", "Linear", severity="warning")
def layer_built_in_forward(mend):
    def forward(m, x):
        return m.head((m.built if mend else nn.Linear(FEATURES, FEATURES))(x))

    return Job(Net(forward, head=mlp(), built=nn.Linear(FEATURES, FEATURES)), *table(), device="cpu")


@fault("unregistered-module", "build the layer once", "Linear", severity="warning")
def layer_built_in_forward_and_moved(mend):
    def forward(m, x):
        return m.head((m.built if mend else nn.Linear(FEATURES, FEATURES).to(x.device))(x))

    return feeding(Net(forward, head=mlp(), built=nn.Linear(FEATURES, FEATURES)), table()[0])


@fault("unregistered-module", "build the layer once", "built in the step", needs_device=True)
def layer_built_in_forward_on_a_device(mend):
    job = layer_built_in_forward(mend)
    job.device = None
    return job


@healthy
def cast_of_a_registered_parameter_kept_in_an_attribute():
    job = with_model(
        lambda m, x: m.head(x * m.cast.to(x.device)), gain=nn.Parameter(torch.ones(FEATURES, dtype=torch.float64))
    )
    job.model.cast, job.device = job.model.gain.float(), "cpu"
    return job


@healthy
def the_model_is_copied_in_the_step():
    def forward(m, x):
        with torch.no_grad():
            soft = copy.deepcopy(m.head)(x)
        return m.head(x) + 0.1 * soft

    return with_model(forward)


def test_unregistered_layers_that_are_meant_so(framework):
    def make():
        in_eval, owned = nn.Linear(FEATURES, FEATURES).eval(), nn.Linear(FEATURES, FEATURES)
        parts = {"stages": [in_eval, owned, nn.Tanh()], "optimizer": torch.optim.SGD(owned.parameters(), lr=0.1)}
        return with_model(lambda m, x: m.head(nn.Sequential(*m.stages)(x)), **parts)

    assert_unchanged(make, framework)
