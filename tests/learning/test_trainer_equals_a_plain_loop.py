"""Invariant 5, through the whole runtime."""

import asyncio
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from fleetlearn.learning.backends.dropout_masks import SeededMasks
from fleetlearn.learning.samples import Samples
from fleetlearn.methods import Centralised, FedAvg, Local
from fleetlearn.node import Method
from fleetlearn.streams import stream
from tests.fleets import PER_NODE, Script, moving, problem, simulate
from tests.learning.reference import assert_same_model, train_plainly

STEPS = 6
CONSTANT = {"schedule": "constant"}
SGD = {"schedule": "constant", "optimizer": "sgd"}


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.Linear(64, 3)

    def forward(self, x):
        return self.head(functional.max_pool2d(self.conv(x).relu(), 2).view(len(x), -1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(2, 4), nn.LSTM(4, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(self.embedding((x > 0).long()))[0][:, -1])


class MixesItsBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Centres(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())[:, :3]


class OneLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)


class RunningMean(OneLayer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6), persistent=False)

    def forward(self, x):
        if self.training:
            self.mean = self.mean.lerp(x.mean(0), 0.5)
        return self.layer(x - self.mean)


class MaxNorm(OneLayer):
    def forward(self, x):
        self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.3)
        return self.layer(x)


class MicroBatches(OneLayer):
    def forward(self, x):
        return torch.cat([self.layer(part) for part in x.split(8)])


class MaskedHead(OneLayer):
    def __init__(self):
        super().__init__()
        self.rare, self.unused = nn.Linear(6, 3), nn.Linear(2, 2)

    def forward(self, x):
        mask = x[:, 0] > 2.5
        return self.layer(x).index_put((mask,), self.rare(x[mask]))


class NormalisedGradient(OneLayer):
    def forward(self, x):
        logits = self.layer(x)
        if logits.requires_grad:
            logits.register_hook(lambda gradient: gradient / gradient.norm())
        return logits


def frozen():
    return nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 3))


def pooled_cnn():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64, 3))


def normalised():
    return nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))


IMAGE, FEATURES = (8, 8, 2), (6,)
STACKED, UNSTACKED = "stacked", "channels-last"
MODELS = {
    "mlp": (None, FEATURES, STACKED),
    "cnn": (pooled_cnn, IMAGE, STACKED),
    "cnn that calls view": (Viewing, IMAGE, STACKED),
    "frozen layer": (frozen, FEATURES, STACKED),
    "tied weights": (Tied, FEATURES, STACKED),
    "unsaved running mean": (RunningMean, FEATURES, STACKED),
    "max norm": (MaxNorm, FEATURES, UNSTACKED),
    "micro-batches": (MicroBatches, FEATURES, STACKED),
    "masked and unused heads": (MaskedHead, FEATURES, UNSTACKED),
    "gradient hook": (NormalisedGradient, FEATURES, UNSTACKED),
    "batch norm": (normalised, IMAGE, STACKED),
    "dropout": (lambda: nn.Sequential(nn.Linear(6, 16), nn.Dropout(), nn.Linear(16, 3)), FEATURES, STACKED),
    "other randomness": (lambda: nn.Sequential(nn.Linear(6, 3), nn.Dropout(), nn.RReLU()), FEATURES, UNSTACKED),
    "embedding and lstm": (Recurrent, FEATURES, STACKED),
    "subclassed layer": (lambda: MixesItsBatch(6, 3), FEATURES, STACKED),
    "statistics of the batch": (lambda: nn.Sequential(Centres(), nn.Linear(6, 3)), FEATURES, STACKED),
}


@pytest.fixture
def pytorchs_masks(monkeypatch):
    """Give the stacked backend the masks that a plain loop draws after `torch.manual_seed`."""

    def draw_mask(self, shape, keep_probability, scale):
        generators = vars(self).setdefault("generators", [torch.Generator().manual_seed(seed) for seed in self._seeds])
        return torch.stack([torch.empty(shape).bernoulli_(keep_probability, generator=g) for g in generators]) * scale

    monkeypatch.setattr(SeededMasks, "draw_mask", draw_mask)
    monkeypatch.setattr(SeededMasks.__init__, "__defaults__", (False,))


@pytest.mark.parametrize("keep_probability", [0.1, 0.5, 0.9])
def test_seeded_masks_are_independent_at_the_rate_and_follow_from_the_seed(keep_probability):
    masks, shape = SeededMasks([1, 2]), (301, 1001)
    (first, other_node), (second, _) = (masks.draw_mask(shape, keep_probability, 3) for _ in range(2))
    assert first.unique().tolist() == [0, 3]
    assert (first != 0).float().mean() == pytest.approx(keep_probability, abs=0.004)
    for one, other in ((first, second), (first[:, 1:], first[:, :-1]), (first, other_node)):
        assert (one * other != 0).float().mean() == pytest.approx(keep_probability**2, abs=0.005)
    assert torch.equal(first, SeededMasks([1]).draw_mask(shape, keep_probability, 3)[0])


def own(node):
    return np.arange(PER_NODE * node, PER_NODE * (node + 1))


def fleet(count=16, duration_s=STEPS):
    return moving(*[0] * count, duration_s=duration_s)


@pytest.mark.parametrize(("backend", "optimizer"), [("auto", "sgd"), ("auto", "adam"), ("reference", "adam")])
@pytest.mark.parametrize("name", MODELS)
def test_any_module_trains_as_it_would_alone(name, backend, optimizer, pytorchs_masks):
    build, shape, expected_backend = MODELS[name]
    task = problem(build, shape)
    simulation = simulate(
        Local(), fleet(), task=task, training=CONSTANT | {"optimizer": optimizer, "backend": backend}, jobs=2
    )

    assert simulation.trainer.plan.name == (expected_backend if backend == "auto" else backend)
    for node in (0, 1, 15):
        assert_same_model(simulation.state_dict(node), train_plainly(task, own(node), node, [0.01] * STEPS, optimizer))


class MasksInLogicalOrder(TorchDispatchMode):
    """PyTorch fills a mask in memory order, which differs for a transposed input."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].copy_(torch.empty(args[0].shape).bernoulli_(args[1]))
        return func(*args, **(kwargs or {}))


class Attends(nn.Module):
    def __init__(self, mask):
        super().__init__()
        self.layer, self.head = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True), nn.Linear(12, 3)
        self.mask = mask

    def forward(self, x):
        later = torch.ones(3, 3, dtype=torch.bool).triu(1)
        tokens = self.layer(x.view(-1, 3, 4), later if self.mask else None, is_causal=self.mask == "causal")
        mixed = nn.functional.scaled_dot_product_attention(tokens, tokens, tokens, ~later, 0.2 * self.training)
        return self.head(mixed.flatten(1))


@pytest.mark.parametrize("mask", [None, "given", "causal"])
def test_stacked_attention_equals_pytorchs_given_the_same_masks(mask, pytorchs_masks):
    task = problem(lambda: Attends(mask), (12,))
    simulation = simulate(Local(), fleet(2), task=task, training=CONSTANT | {"optimizer": "sgd"}, jobs=2)
    assert simulation.trainer.plan.name == STACKED
    with MasksInLogicalOrder():
        expected = train_plainly(task, own(1), 1, [0.01] * STEPS, "sgd")
    assert_same_model(simulation.state_dict(1), expected)


def test_the_users_module_and_random_state_are_left_as_they_were():
    task = problem(MODELS["dropout"][0])
    before, random_state = copy.deepcopy(task.model), torch.get_rng_state()
    simulate(Local(), fleet(2), task=task)
    assert_same_model(dict(before.state_dict()), task.model)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_rate_decays_over_the_second_half():
    task = problem()
    simulation = simulate(Local(), fleet(2, duration_s=8), task=task)
    rates = 0.01 * np.array([1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert_same_model(simulation.state_dict(1), train_plainly(task, own(1), 1, rates))


class Anchored(Method):
    """A proximal term, as in FedProx, and a shifted gradient, as in ProxSkip, both different on each node."""

    async def run(self, node):
        weights = await node.weights()
        await node.remember(anchor=torch.full_like(weights, node.number / 10), shift=weights * 0 + node.number / 100)
        await node.set_learning_rate(0.01 * (1 + node.number % 2))

    def loss(self, batch):
        return batch.mean() + 0.5 * (batch.weights - batch.state["anchor"]).square().sum(-1)

    def correct(self, gradient, batch):
        return gradient + batch.state.get("shift", 0) * ("anchor" in batch.state)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_method_changes_loss_gradient_and_rate_on_the_stacked_path(optimizer):
    task = problem()
    simulation = simulate(Anchored(), fleet(), task=task, training=CONSTANT | {"optimizer": optimizer})
    assert simulation.trainer.plan.name == STACKED
    for node in (2, 3):
        expected = train_plainly(
            task,
            own(node),
            node,
            [0.01 * (1 + node % 2)] * STEPS,
            optimizer,
            extra_loss=lambda weights, node=node: sum(0.5 * (w - node / 10).square().sum() for w in weights),
            shift=node / 100,
        )
        assert_same_model(simulation.state_dict(node), expected)


def test_nodes_differ_in_speed_and_do_not_train_while_absent():
    task = problem()
    movement = moving(0, 0, (0, (2, 4), (7, 10)), *[0] * 13, duration_s=10)
    simulation = simulate(Local(), movement, task=task, training=CONSTANT, nodes={1: {"steps_per_second": 2.5}})
    for node, steps in {0: 10, 1: 25, 2: 5, 3: 10}.items():
        assert_same_model(simulation.state_dict(node), train_plainly(task, own(node), node, [0.01] * steps))


def test_a_method_gets_exactly_the_steps_it_asks_for_at_the_nodes_own_speed():
    done_s = {}

    async def script(node):
        await node.pause()
        await asyncio.sleep(2.5)
        await node.train(3 + node.number)
        done_s[node.number] = node.time_s

    task = problem()
    simulation = simulate(Script(script=script), fleet(2, duration_s=20), task=task, training=CONSTANT)
    assert done_s == {0: 5, 1: 6}
    assert_same_model(simulation.state_dict(1), train_plainly(task, own(1), 1, [0.01] * 4))


def test_each_step_draws_on_the_data_held_at_its_own_tick():
    task, gathered = problem(), np.arange(500, 560)
    arriving = {0: {"arriving": [(2.5, Samples.of(gathered))]}}
    simulation = simulate(Local(), fleet(2), task=task, training=CONSTANT, nodes=arriving)
    expected = train_plainly(task, lambda step: own(0) if step < 2 else np.r_[own(0), gathered], 0, [0.01] * STEPS)
    assert_same_model(simulation.state_dict(0), expected)


def test_fedavg_is_the_mean_weighted_by_data_size():
    task = problem()
    sizes = {0: np.arange(10), 1: np.arange(100, 130)}
    nodes = {node: {"data": Samples.of(ids)} for node, ids in sizes.items()}
    simulation = simulate(FedAvg(round_s=STEPS), fleet(2), task=task, training=SGD, nodes=nodes)
    first, second = (train_plainly(task, ids, n, [0.01] * STEPS, "sgd").state_dict() for n, ids in sizes.items())
    for node in sizes:
        expected = {name: 0.25 * first[name] + 0.75 * second[name] for name in first}
        torch.testing.assert_close(simulation.state_dict(node), expected)


def test_centralised_is_one_model_on_the_fleets_total_batch():
    task, count = problem(), 16
    simulation = simulate(Centralised(), fleet(count), task=task, training=CONSTANT)
    model = copy.deepcopy(task.model)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    streams = [stream(0, "batches", node) for node in range(count)]
    for _ in range(STEPS):
        (x,), y = task.train.batch((np.concatenate([s.random(8) for s in streams]) * count * PER_NODE).astype(int))
        optimiser.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    assert_same_model(simulation.state_dict(7), model)
    assert simulation.ledger.samples_shared == count * PER_NODE


@pytest.mark.parametrize(
    ("training", "options"),
    [
        ({"optimizer": "sgd", "momentum": 0.8, "weight_decay": 0.1}, {"momentum": 0.8, "weight_decay": 0.1}),
        ({"optimizer": "adam", "momentum": 0.5, "weight_decay": 0.1}, {"betas": (0.5, 0.999), "weight_decay": 0.1}),
        ({"optimizer": "adamw", "weight_decay": 0.5}, {"weight_decay": 0.5}),
    ],
)
def test_momentum_and_weight_decay_are_pytorchs(training, options):
    task = problem()
    simulation = simulate(Local(), fleet(12), task=task, training=CONSTANT | training)
    ids = np.arange(PER_NODE, 2 * PER_NODE)
    wanted = train_plainly(task, ids, 1, [0.01] * STEPS, training["optimizer"], **options)
    assert_same_model(simulation.state_dict(1), wanted)


@pytest.mark.parametrize(
    ("training", "shares"),
    [
        ({"schedule": "cosine"}, [1, 0.9330127, 0.75, 0.5, 0.25, 0.0669873]),
        ({"schedule": "step"}, [1, 1, 1, 0.1, 0.1, 0.01]),
        ({"schedule": "constant", "warmup_s": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
    ],
)
def test_schedules_give_these_rates(training, shares):
    task = problem()
    wanted = train_plainly(task, np.arange(PER_NODE), 0, [0.01 * share for share in shares])
    assert_same_model(simulate(Local(), fleet(2), task=task, training=training).state_dict(0), wanted)
