"""Training loops in the styles that people write them. Each takes the data, and returns what it has trained."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from support.runs import BATCH, CLASSES, FEATURES, Net, loader, mlp

STYLES = {}


def style(evaluates=False):
    def add(train):
        STYLES[train.__name__] = train, evaluates
        return train

    return add


def learner(model=None):
    model = mlp() if model is None else model
    return model, torch.optim.SGD(model.parameters(), lr=0.05)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train_epoch(model, optimizer, batches):
    model.train()
    for x, y in batches:
        update(optimizer, F.cross_entropy(model(x), y))


@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    return sum(F.cross_entropy(model(x), y).item() for x, y in batches)


@style(evaluates=True)
def epochs_with_validation(x, y):
    model, optimizer = learner(nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(FEATURES), mlp()))
    training, validation = loader(x, y, shuffle=True), loader(x, y % CLASSES)
    for _ in range(2):
        train_epoch(model, optimizer, tqdm(training, disable=None))
        evaluate(model, validation)
    return model


@style(evaluates=True)
def evaluation_first(x, y):
    model, optimizer = learner()
    evaluate(model, loader(x, y % CLASSES))
    train_epoch(model, optimizer, loader(x, y))
    return model


@style(evaluates=True)
def evaluation_on_the_training_loader(x, y):
    (model, optimizer), batches = learner(), loader(x, y)
    train_epoch(model, optimizer, batches)
    evaluate(model, batches)
    return model


@style(evaluates=True)
def one_loop_for_both_phases(x, y):
    model, optimizer = learner(nn.Sequential(nn.Dropout(0.1), mlp()))
    for phase, batches in [("train", loader(x, y)), ("val", loader(x, y))] * 2:
        model.train(phase == "train")
        for inputs, labels in batches:
            with torch.set_grad_enabled(phase == "train"):
                loss = F.cross_entropy(model(inputs), labels)
                if phase == "train":
                    update(optimizer, loss)
    return model


@style(evaluates=True)
def evaluation_with_gradients(x, y):
    model, optimizer = learner()
    train_epoch(model, optimizer, loader(x, y))
    model.eval()
    for inputs, labels in loader(x, y):
        F.cross_entropy(model(inputs), labels).item()
    return model


@style(evaluates=True)
def evaluation_with_no_call_of_eval(x, y):
    model, optimizer = learner()
    train_epoch(model, optimizer, loader(x, y))
    with torch.inference_mode():
        for inputs, labels in loader(x, y):
            (model(inputs).argmax(1) == labels).sum()
    return model


@style(evaluates=True)
def whole_data_at_once(x, y):
    model, optimizer = learner()
    for _ in range(5):
        model.train()
        update(optimizer, F.cross_entropy(model(x), y))
        model.eval()
        with torch.no_grad():
            model(x).argmax(1)
    return model


@style(evaluates=True)
def random_slices_with_estimates(x, y):
    model, optimizer = learner()

    def get_batch():
        rows = torch.randint(len(x), (32,))
        return x[rows], y[rows]

    for step in range(7):
        if step % 3 == 2:
            evaluate(model, [get_batch(), get_batch()])
            model.train()
        inputs, labels = get_batch()
        update(optimizer, F.cross_entropy(model(inputs), labels))
    return model


@style()
def endless_batches(x, y):
    model, optimizer = learner()

    def cycle(batches):
        while True:
            yield from batches

    batches = cycle(loader(x, y, shuffle=True))
    for _ in range(9):
        inputs, labels = next(batches)
        update(optimizer, F.cross_entropy(model(inputs), labels))
    return model


@style()
def next_batch_fetched_before_backward(x, y):
    model, optimizer = learner()
    batches = iter(loader(x, y))
    inputs, labels = next(batches)
    for _ in range(5):
        loss = F.cross_entropy(model(inputs), labels)
        inputs, labels = next(batches)
        update(optimizer, loss)
    return model


@style()
def a_look_at_one_batch_first(x, y):
    batches = loader(x, y)
    sample, _ = next(iter(batches))
    model, optimizer = learner(mlp(inputs=sample.shape[1]))
    assert model(sample).shape == (BATCH, CLASSES)
    train_epoch(model, optimizer, batches)
    return model


@style()
def one_batch_over_and_over(x, y):
    inputs, labels = next(iter(loader(x, y)))
    model, optimizer = learner()
    for _ in range(5):
        update(optimizer, F.cross_entropy(model(inputs), labels))
    return model


@style()
def statistics_of_the_data_first(x, y):
    batches = loader(x, y)
    mean = sum(inputs.mean() for inputs, _ in batches) / len(batches)
    model, optimizer = learner(Net(lambda m, x: m.head(x - mean), head=mlp()))
    train_epoch(model, optimizer, batches)
    return model


@style()
def features_of_another_model_first(x, y):
    backbone = mlp(FEATURES).eval()
    with torch.no_grad():
        features = torch.cat([backbone(inputs) for inputs, _ in loader(x, y)])
    model, optimizer = learner()
    train_epoch(model, optimizer, loader(features, y))
    return model


@style()
def batches_in_a_list(x, y):
    model, optimizer = learner()
    train_epoch(model, optimizer, list(loader(x, y)))
    return model


@style()
def two_loaders_zipped(x, y):
    model, optimizer = learner()
    for (inputs, labels), (unlabelled,) in zip(loader(x, y), itertools.cycle(loader(x * 2))):
        update(optimizer, F.cross_entropy(model(inputs), labels) + model(unlabelled).square().mean())
    return model


@style()
def accumulation(x, y):
    model, optimizer = learner()
    for step, (inputs, labels) in enumerate(loader(x, y), 1):
        (F.cross_entropy(model(inputs), labels) / 3).backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model


@style()
def losses_summed_over_batches(x, y):
    (model, optimizer), total = learner(), 0
    for step, (inputs, labels) in enumerate(loader(x, y), 1):
        total = total + F.cross_entropy(model(inputs), labels)
        if step % 2 == 0:
            update(optimizer, total)
            total = 0
    return model


@style()
def no_optimizer(x, y):
    model = mlp()
    for inputs, labels in loader(x, y):
        F.cross_entropy(model(inputs), labels).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.05 * weight.grad
        model.zero_grad()
    return model


@style()
def gradients_as_values(x, y):
    model = mlp()
    for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(model(inputs), labels), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.data -= 0.05 * gradient
    return model


@style()
def no_module(x, y):
    weights = torch.zeros(FEATURES, CLASSES, requires_grad=True)
    optimizer = torch.optim.SGD([weights], lr=0.05)
    for inputs, labels in loader(x, y):
        update(optimizer, F.cross_entropy(inputs @ weights, labels))
    return nn.ParameterList([weights.detach()])


@style()
def closure(x, y):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def loss_again():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(loss_again)
    return model


@style()
def a_cell_in_a_loop(x, y):
    parts, optimizer = learner(nn.ModuleList([nn.GRUCell(1, 5), nn.Linear(5, CLASSES)]))
    cell, head = parts
    for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        state = None
        for column in inputs.split(1, dim=1):
            state = cell(column, state)
        update(optimizer, F.cross_entropy(head(state), labels))
    return parts


@style()
def a_teacher_and_an_average(x, y):
    teacher, (student, optimizer) = mlp().eval(), learner()
    average = copy.deepcopy(student)
    for inputs, labels in loader(x, y):
        with torch.no_grad():
            taught = teacher(inputs)
        scores = student(inputs)
        update(optimizer, F.cross_entropy(scores, labels) + F.mse_loss(scores, taught))
        for mean, weight in zip(average.parameters(), student.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.1)
    return average


@style()
def acting_then_learning(x, y):
    policy, optimizer = learner()
    target = copy.deepcopy(policy).eval()
    for step, state in enumerate(x[:16]):
        with torch.no_grad():
            policy(state[None]).argmax()
        if step >= 10:
            with torch.no_grad():
                worth = target(x).max(1).values
            scores = policy(x)
            update(optimizer, F.cross_entropy(scores, y) + F.smooth_l1_loss(scores[:, 0], worth))
    return policy


@style()
def adversarial_examples(x, y):
    model, optimizer = learner()
    for inputs, labels in loader(x, y):
        inputs.requires_grad_()
        model.eval()
        (direction,) = torch.autograd.grad(F.cross_entropy(model(inputs), labels), inputs)
        model.train()
        update(optimizer, F.cross_entropy(model(inputs.detach() + 0.1 * direction.sign()), labels))
    return model


def gan_step(generator, critic, optimizers, real, labels):
    fake = generator(torch.randn_like(real))
    update(optimizers[0], F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean())
    update(optimizers[1], F.cross_entropy(critic(fake), labels))


@style()
def gan(x, y):
    (generator, second), (critic, first) = learner(mlp(FEATURES)), learner()
    for real, labels in loader(x, y):
        gan_step(generator, critic, (first, second), real, labels)
    return generator


@style()
def gan_with_no_loader(x, y):
    (generator, second), (critic, first) = learner(mlp(FEATURES)), learner()
    for _ in range(5):
        gan_step(generator, critic, (first, second), x, y)
    return generator


@style()
def five_turns_of_the_critic(x, y):
    (generator, second), (critic, first) = learner(mlp(FEATURES)), learner()
    for real, labels in loader(x, y):
        for _ in range(5):
            update(first, critic(generator(torch.randn_like(real)).detach()).mean() - critic(real).mean())
        update(second, F.cross_entropy(critic(generator(torch.randn_like(real))), labels))
    return generator


@style()
def mixed_precision_with_a_scaler(x, y):
    (model, optimizer), scaler = learner(), torch.amp.GradScaler("cpu")
    for inputs, labels in loader(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = F.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


@style()
def loader_with_a_worker(x, y):
    model, optimizer = learner()
    train_epoch(model, optimizer, loader(x, y, num_workers=1, shuffle=True))
    return model


@style()
def compiled_model(x, y):
    model, optimizer = learner()
    train_epoch(torch.compile(model, backend="eager", fullgraph=True), optimizer, loader(x, y))
    return model


@style()
def compiled_loss_function(x, y):
    model, optimizer = learner()
    loss_of = torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend="eager", fullgraph=True)
    for inputs, labels in loader(x, y):
        update(optimizer, loss_of(inputs, labels))
    return model


@style()
def traced_model(x, y):
    model, optimizer = learner(torch.jit.trace(mlp(), x))
    train_epoch(model, optimizer, loader(x, y))
    return model


@style(evaluates=True)
def under_fabric(x, y):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", devices=1, precision="bf16-mixed")
    model, optimizer = fabric.setup(*learner())
    training, validation = fabric.setup_dataloaders(loader(x, y), loader(x, y))
    for inputs, labels in training:
        optimizer.zero_grad()
        fabric.backward(F.cross_entropy(model(inputs), labels))
        optimizer.step()
    evaluate(model, validation)
    return model


@style(evaluates=True)
def under_accelerate(x, y):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, training, validation = accelerator.prepare(*learner(), loader(x, y, shuffle=True), loader(x, y))
    for inputs, labels in training:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(inputs), labels))
            optimizer.step()
            optimizer.zero_grad()
    evaluate(model, validation)
    return model
