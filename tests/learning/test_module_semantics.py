"""Each node's model against a plain PyTorch loop on a freshly built module."""

import copy
import dataclasses
import gc
import io
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import fleetlearn
from fleetlearn.errors import InputError
from fleetlearn.learning.workers import Workers
from fleetlearn.methods import Local
from fleetlearn.sim import checkpoint
from fleetlearn.sim.simulation import Simulation
from fleetlearn.streams import stream
from fleetlearn.tasks.user_models import copy_user_model, initialise_lazy_layers
from tests import fleets
from tests.learning.semantic_models import STATEFUL_MODELS, STATELESS_MODELS, Custom, build_mlp, count_step

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::UserWarning")

MODELS = STATELESS_MODELS | STATEFUL_MODELS
NODE_COUNT, STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 3, 6, 8, 0.01
OPTIMIZER_OPTIONS = {"adam": {"weight_decay": 0.01}, "sgd": {"momentum": 0.9}}


@pytest.fixture(autouse=True)
def _use_one_thread():
    with Workers(1):
        yield


def get_job_count(name):
    """Forking is slow, so only models whose state could leak between the nodes of one process use two."""
    names = ("non-reentrant checkpoint", "numpy randomness", "nonlocal counter", "late buffer", "torch.Generator")
    return 2 if name in names else 1


def build_seeded(build):
    torch.manual_seed(0)
    return build()


def create_setup(model, optimizer="sgd", backend="auto", node_count=NODE_COUNT, is_float32=True):
    problem = dataclasses.replace(fleets.problem(), model=copy_user_model(model, is_float32))
    training = {"schedule": "constant", "optimizer": optimizer, "backend": backend, **OPTIMIZER_OPTIONS[optimizer]}
    return fleets.setup(Local(), fleets.moving(*[0] * node_count, duration_s=STEP_COUNT), problem, training=training)


def train_in_plain_loop(build, problem, node, optimizer_name):
    model = build_seeded(build)
    model.train()
    optimizer_class = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[optimizer_name]
    optimizer = optimizer_class(model.parameters(), LEARNING_RATE, **OPTIMIZER_OPTIONS[optimizer_name])
    batch_rng, seed_rng = stream(0, "batches", node), stream(0, "dropout", node)
    for _ in range(STEP_COUNT):
        (x,), y = problem.train.batch(((node + batch_rng.random(BATCH_SIZE)) * fleets.PER_NODE).astype(int))
        seed = int(seed_rng.bit_generator.random_raw()) >> 1
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def assert_matches_plain_loop(simulation, build, optimizer, tolerance=2e-5):
    problem = simulation.setup.problem
    (x,), y = problem.test.batch(np.arange(len(problem.test.groups)))
    for node in range(NODE_COUNT):
        model = train_in_plain_loop(build, problem, node, optimizer)
        torch.testing.assert_close(simulation.state_dict(node), dict(model.state_dict()), rtol=1e-4, atol=tolerance)
        model.eval()
        with torch.no_grad():
            expected_loss = float(functional.cross_entropy(model(x), y))
        assert simulation.node_scores[node]["loss"] == pytest.approx(expected_loss, abs=10 * tolerance)


@pytest.mark.parametrize(("backend", "optimizer"), [("reference", "sgd"), ("auto", "adam")])
@pytest.mark.parametrize("name", MODELS)
def test_weights_and_scores_match_plain_loop(name, backend, optimizer):
    model = build_seeded(MODELS[name])
    initial = copy.deepcopy(model.state_dict())
    simulation = fleets.run(create_setup(model, optimizer, backend), get_job_count(name))

    assert_matches_plain_loop(simulation, MODELS[name], optimizer)
    torch.testing.assert_close(model.state_dict(), initial, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("name", STATEFUL_MODELS)
def test_resumed_run_matches_plain_loop(name):
    def create_simulation(workers):
        return Simulation(create_setup(build_seeded(MODELS[name])), io.StringIO(), io.StringIO(), workers)

    def save_checkpoint(_fraction):
        if 4 <= first.time_s < 5:
            checkpoint.save(first, Path("checkpoint"), {})

    with Workers(1) as workers:
        first = create_simulation(workers)
        first.run(save_checkpoint, lambda _row: None)
    with Workers(get_job_count(name), min_work_bytes=0) as workers:
        resumed = create_simulation(workers)
        checkpoint.restore(resumed, Path("checkpoint"))
        resumed.run(lambda _fraction: None, lambda _row: None)

    assert_matches_plain_loop(resumed, MODELS[name], "sgd")


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 2e-5), (torch.half, 2e-3), (torch.bfloat16, 1e-2)])
def test_parameter_keeps_its_dtype(dtype, tolerance, backend):
    def build():
        return Custom(lambda self, h: self.inner(h.to(dtype)).float(), inner=nn.Linear(6, 6, dtype=dtype))

    simulation = fleets.run(create_setup(build_seeded(build), backend=backend, is_float32=False))
    assert_matches_plain_loop(simulation, build, "sgd", tolerance)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_sparse_gradients_match_plain_loop(backend):
    def build():
        return Custom(lambda self, h: h + self.table(h.argmax(1)), table=nn.Embedding(6, 6, sparse=True))

    assert_matches_plain_loop(fleets.run(create_setup(build_seeded(build), backend=backend)), build, "sgd")


def test_lazy_layers_are_initialised_without_a_forward_pass():
    model = Custom(lambda self, h: self.auxiliary(h) if self.training else self.norm(h))
    model.auxiliary, model.norm = nn.LazyLinear(6), nn.LazyBatchNorm1d()
    module = copy_user_model(model)
    initialise_lazy_layers(module, [torch.randn(4, 6)])

    assert (type(module.auxiliary), module.norm.num_batches_tracked) == (nn.Linear, 0)
    assert model.auxiliary.has_uninitialized_params()
    assert_matches_plain_loop(fleets.run(create_setup(module)), lambda: copy.deepcopy(module), "sgd")


def test_uncalled_lazy_layer_is_rejected():
    with pytest.raises(InputError, match="lazy layer unused"):
        initialise_lazy_layers(Custom(lambda self, h: h, unused=nn.LazyLinear(2)), [torch.randn(4, 6)])


@pytest.mark.parametrize("create_alias", [lambda weight: nn.Parameter(weight.T), lambda weight: weight.T])
def test_aliased_trainable_tensors_are_rejected(create_alias):
    model = build_mlp()
    model.transposed = create_alias(model[0].weight)
    with pytest.raises(InputError, match=r"(?=.*transposed)(?=.*0\.weight).*same memory"):
        copy_user_model(model)


def test_disjoint_slices_of_one_storage_are_accepted():
    copy_user_model(nn.ParameterList(torch.randn(4, 4).chunk(2, 1)))


@pytest.mark.parametrize(
    ("statement", "name"),
    [("global step; step += 1; n = step", "step"), ("Net.count += 1; n = Net.count", "Net.count")],
)
def test_output_that_depends_on_state_outside_the_module_is_rejected(statement, name):
    namespace = {"nn": nn, "step": 0, "__name__": "script"}
    exec(
        f"class Net(nn.Linear):\n count = 0\n def forward(self, x): {statement}; return super().forward(x) / n",
        namespace,
    )
    with pytest.raises(InputError, match=f"changes {name}, which is outside the module"):
        fleets.run(create_setup(namespace["Net"](6, 3)))


def test_use_of_the_original_parameter_is_rejected():
    class Net(nn.Linear):
        def forward(self, x):
            return Net.original.weight.sum() * super().forward(x)

    Net.original = Net(6, 3)
    with pytest.raises(InputError, match="original of the parameter weight"):
        fleets.run(create_setup(Net.original))


def test_late_shape_change_of_merged_buffer_is_rejected():
    def update_mean(self, h):
        if self.training:
            self.mean = h.detach().mean(0) if count_step(self) < 4 else h.detach().mean()
        return h - self.mean

    with pytest.raises(InputError, match=r"changes mean from torch.float32 of shape \(6,\)"):
        fleets.run(create_setup(Custom(update_mean, mean=torch.zeros(6), step=0)))


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("is_stateful", [False, True])
def test_frozen_backbone_is_not_stored_per_node(is_stateful, backend):
    width = 50_021
    model = Custom(
        lambda self, h: self.backbone(h)[:, :6] * (count_step(self) if is_stateful else 1),
        backbone=nn.Linear(6, width).requires_grad_(False),
        step=0,
    )
    simulation = fleets.run(create_setup(model, backend=backend, node_count=8))
    del model
    gc.collect()

    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)]
    assert len({tensor.data_ptr() for tensor in tensors if tensor.shape == (width, 6)}) == 1
    assert simulation.trainer.schema.size < 100


@pytest.mark.skipif(sys.platform != "linux", reason="rehearse requires Linux")
def test_rehearsal_scores_use_each_nodes_attributes(small):
    dataset = TensorDataset(*map(torch.from_numpy, fleets.blobs(80)))
    task = fleetlearn.Task(build_seeded(MODELS["nonlocal counter"]), dataset, dataset)
    settings = small | {"task.name": task, "task.data": None, "duration": 4, "world.vehicles": 2}
    simulated, rehearsed = (
        run(method="gossip", set=settings | {"radio.range_m": 1}) for run in (fleetlearn.run, fleetlearn.rehearse)
    )
    assert rehearsed.loss == pytest.approx(simulated.loss, rel=1e-4)
