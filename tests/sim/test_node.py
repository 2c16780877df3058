"""A node's model, data and memory."""

import asyncio
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from fleetlearn.errors import InputError
from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.samples import Samples
from fleetlearn.methods import FedAvg, Local
from fleetlearn.node import Method
from tests.fleets import Script, moving, problem, simulate


def test_a_message_is_a_snapshot_and_a_merge_applies_to_the_weights_on_arrival():
    seen = {}

    async def script(node):
        if node.number == 0:
            weights = await node.weights()
            seen["sent"] = weights.clone()
            sending = asyncio.create_task(node.send(1, weights))
            await asyncio.sleep(1)
            weights += 100
            await sending
        else:
            seen["arrived"] = (await node.receive()).message
            seen["before"] = await node.weights()
            await node.merge(seen["arrived"], 0.25)
            seen["after"], seen["time_s"] = await node.weights(), node.time_s

    simulate(Script(script=script), moving(0, 10), radio={"model_mb": 31})
    assert seen["time_s"] == pytest.approx(8, abs=1e-3)
    assert torch.equal(seen["arrived"], seen["sent"])
    assert not torch.equal(seen["before"], seen["sent"])
    torch.testing.assert_close(seen["after"], 0.75 * seen["before"] + 0.25 * seen["sent"])


def test_bad_updates_are_refused_and_counted_and_a_sparse_one_moves_only_its_entries():
    seen = {}

    async def script(node):
        before = await node.weights()
        bad = [before * math.nan, before + math.inf, before[1:], before[None], None, "model"]
        seen["taken"] = [await node.merge(update, 0.5) for update in bad] + [await node.merge(before, math.nan)]
        await node.merge(Sparse.of(before + 2, torch.arange(len(before)) < 3), 0.5)
        seen["moved"] = await node.weights() - before

    simulation = simulate(Script(script=script), moving(0))
    assert not any(seen["taken"])
    assert simulation.measurements.updates_refused == 7
    torch.testing.assert_close(seen["moved"], (torch.arange(len(seen["moved"])) < 3).float())


def test_evaluation_gives_the_modules_own_losses_also_right_after_a_merge():
    task, seen = problem(), []

    async def script(node):
        samples = Samples(np.array([5, 2]), np.array([3.0, 1.0]))
        seen.append(await node.evaluate(samples))
        await node.merge(await node.weights() * 0, 1)
        seen.append(await node.evaluate(samples))

    simulate(Script(script=script), moving(0), task=task)
    (x,), y = task.train.batch(np.array([5, 2]))
    expected = functional.cross_entropy(task.model(x), y, reduction="none")
    torch.testing.assert_close(seen[0].mean(), 0.75 * expected[0] + 0.25 * expected[1])
    assert seen[1].losses.tolist() == pytest.approx([math.log(3)] * 2)


@pytest.mark.parametrize("use", ["evaluate", "absorb", "broadcast"])
def test_a_node_cannot_use_samples_that_it_never_received(use):
    async def script(node):
        await getattr(node, use)(Samples.of(np.array([0, 79])))

    with pytest.raises(ValueError, match="neither holds nor has received"):
        simulate(Script(script=script), moving(0, 10))


def test_the_ideal_link_is_only_for_methods_that_declare_it():
    class Cheat(Method):
        async def run(self, node):
            await node.average(1)

    with pytest.raises(TypeError, match="must declare"):
        simulate(Cheat(), moving(0))


def test_a_method_restarts_after_an_absence_with_its_state():
    starts = []

    async def script(node):
        starts.append((node.time_s, node.state.get("visits", 0)))
        await node.remember(visits=starts[-1][1] + 1)
        await asyncio.sleep(1000)

    simulate(Script(script=script), moving((0, (2, 5), (9, 12), (20, 30))))
    assert starts == [(2, 0), (9, 1), (20, 2)]


def test_a_methods_measurements_are_averaged_over_each_period():
    async def script(node):
        await asyncio.sleep(11)
        node.record("mood", node.number)
        node.record("loss", -1)

    curve = simulate(Script(script=script), moving(0, 0, 0, 0)).curve
    assert [point.get("mood") for point in curve] == [None, None, 1.5, None]
    assert curve[2]["loss"] > 0


def test_a_loop_that_lets_no_time_pass_is_stopped():
    async def script(node):
        while True:
            await asyncio.sleep(0)

    with pytest.raises(InputError, match="never lets time pass"):
        simulate(Script(script=script), moving(0))


def test_scores_are_plain_held_out_means_over_the_nodes_that_have_appeared():
    task = problem()
    simulation = simulate(Local(), moving(0, (0, (25, 30))), task=task)
    alone = simulate(Local(), moving(0), task=task)
    assert simulation.curve[2] == pytest.approx(alone.curve[2])

    (x,), y = task.test.batch(np.arange(90))
    scores = []
    for node in (0, 1):
        task.model.load_state_dict(simulation.state_dict(node))
        scores.append((functional.cross_entropy(task.model(x), y).item(), (task.model(x).argmax(1) == y).sum() / 90))
    assert (simulation.curve[-1]["loss"], simulation.curve[-1]["accuracy"]) == pytest.approx(np.mean(scores, 0))


def test_under_fedavg_a_late_arrival_starts_from_the_current_model():
    simulation = simulate(FedAvg(round_s=10), moving((0, (0, 11)), (0, (20, 21))), training={"steps_per_second": 0.2})
    assert torch.equal(*simulation.trainer.weights)
    assert not torch.equal(simulation.trainer.weights[1], simulation.trainer.schema.initial_vector())


def test_a_simulation_runs_inside_another_event_loop():
    async def notebook_cell():
        steps = simulate(Local(), moving(0)).trainer.learners[0].steps_taken
        await asyncio.sleep(0.001)
        return steps

    assert asyncio.run(notebook_cell()) == 30


def test_tasks_that_a_method_starts_end_when_its_node_leaves_and_their_errors_are_raised():
    tasks = []

    async def keep_training(node):
        while True:
            await node.train(1)

    async def script(node):
        tasks.append(asyncio.create_task(keep_training(node)))

    assert simulate(Script(script=script), moving((0, (0, 5)))).trainer.learners[0].steps_taken == 5

    async def careless(node):
        asyncio.create_task(node.compress(2))  # noqa: RUF006

    with pytest.raises(ValueError, match="keep fraction"):
        simulate(Script(script=careless), moving(0))
