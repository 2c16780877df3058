import dataclasses
import math

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter1d
from torch import nn

import fleetlearn
from fleetlearn.learning.distortion import motion_blur
from fleetlearn.methods import Edge, Local
from fleetlearn.runtime.equipment import CameraSettings, HardwareSettings
from fleetlearn.world.outages import Outage
from tests.fleets import Script, moving, problem, run, setup

# A step of 8 samples takes 0.64 gigacycles, and an upload 1 s at 1 W.
RADIO = {"model_mb": 0.5, "sample_kb": 10, "range_m": 200}
ALIKE = HardwareSettings(max_cpu_ghz=2, cycles_per_bit=1000, link_state=4e6)


def simulate(method, movement, hardware=ALIKE, radio=None, **changes):
    prepared = setup(method, movement, radio=RADIO | (radio or {}), training={"steps_per_second": 4})
    return run(dataclasses.replace(prepared, hardware=hardware, **changes))


def rows(simulation, **wanted):
    return [row for row in simulation.rows if wanted.items() <= row.items()]


def steps(simulation):
    return [learner.steps_taken for learner in simulation.trainer.learners]


def test_frequency_and_power_set_time_and_energy_up_to_the_hardwares_limits():
    async def script(node):
        await node.pause()
        if node.number == 0:
            await node.train(5, cpu_hz=0.5e9)
            await node.train(5, cpu_hz=9e9)
            await node.send(1, await node.weights(), power_w=0.25)

    simulation = simulate(Script(script=script), moving(0, 10))
    spent = [(row["end_s"] - row["start_s"], row["energy_j"]) for row in simulation.rows]
    np.testing.assert_allclose(spent, [(6.4, 3.2 * 0.5**2), (1.6, 3.2 * 2**2), (2, 0.5)], rtol=1e-3)
    assert steps(simulation) == [10, 0]
    assert simulation.curve[-1]["energy_j"] == pytest.approx(0.8 + 12.8 + 0.5, rel=1e-3)


@pytest.mark.parametrize(("share_time", "time_weight"), [(False, 0.5), (True, 0.25)])
def test_a_round_is_what_the_solver_plans_and_everybody_downloads(share_time, time_weight):
    simulation = simulate(
        Edge(select=2, take_turns=False, share_time=share_time), moving(0, 10, 20, 30, duration_s=40, roadside=[0])
    )
    fleet = {"speed_mps": [0, 0], "position_m": 0, "data_bits": 10 * 8 * 80_000, "cycles_per_bit": 1000}
    plan = fleetlearn.allocate(
        fleet | {"model_bits": 4e6, "link_state": 4e6, "max_cpu_hz": 2e9}, 2, 400, time_weight=time_weight
    )
    count, planned = round(-10 * math.log(plan.theta)), plan.vehicles[0]

    training, upload = rows(simulation, link="cpu")[0], rows(simulation, receiver=4, content="model")[0]
    assert training["end_s"] - training["start_s"] == pytest.approx(count * 0.64e9 / planned.cpu_hz, rel=1e-3)
    assert upload["energy_j"] == pytest.approx(math.sqrt(planned.power_w), rel=1e-3)
    assert sorted(map(bool, steps(simulation)[:4])) == [False, False, True, True]
    assert {row["receiver"] for row in rows(simulation, sender=4, content="model")} == {0, 1, 2, 3}
    assert simulation.curve[-1]["loss"] < 0.8 * simulation.curve[0]["loss"]


def test_the_servers_model_is_the_plain_mean_of_the_updates():
    simulation = simulate(Edge(select=2), moving(0, 10, duration_s=6, roadside=[0]), radio={"model_mb": 0.1})
    uploads = rows(simulation, receiver=2, content="model", outcome="delivered")
    until_s = uploads[1]["end_s"] + 1e-3
    movement = dataclasses.replace(moving(0, 10, duration_s=6, roadside=[0]), duration_s=until_s)
    first, second, server = simulate(Edge(select=2), movement, radio={"model_mb": 0.1}).trainer.weights
    assert not torch.equal(first, second)
    torch.testing.assert_close(server, (first + second) / 2)


def test_taking_turns_gives_costly_vehicles_their_share():
    movement, varied = moving(*range(8), duration_s=250, roadside=[0]), HardwareSettings()
    cheapest, in_turns = (
        steps(simulate(Edge(select=2, take_turns=each), movement, varied))[:8] for each in (False, True)
    )
    assert sum(count > 5 for count in cheapest) == 2
    assert min(in_turns) > 5


def test_a_fast_vehicle_is_not_selected_unless_the_blur_limit_allows():
    movement = moving(0, lambda t: 18 * t - 190, duration_s=20, roadside=[0])
    assert [steps(simulate(Edge(max_blur_px=limit), movement))[1] > 0 for limit in (16, 17)] == [False, True]


def test_a_vehicle_that_leaves_loses_its_update_and_the_rounds_go_on():
    simulation = simulate(Edge(), moving(0, (10, (0, 3)), duration_s=40, roadside=[0]))
    assert rows(simulation, sender=1, link="cpu")[0]["outcome"] == "cut"
    assert not rows(simulation, sender=1, content="model")
    assert len(rows(simulation, sender=0, content="model", outcome="delivered")) > 2


@pytest.mark.parametrize("backhaul", ["none", "ring", "full"])
def test_servers_share_a_model_only_over_wires(backhaul):
    simulation = simulate(
        Edge(), moving(0, 5000, duration_s=40, roadside=[0, 2500, 9000]), radio={"backhaul": backhaul}
    )
    start = simulation.trainer.schema.initial_vector()
    assert [torch.equal(row, start) for row in simulation.trainer.weights[2:]] == [False, *[backhaul == "none"] * 2]


def test_many_servers_keep_batch_norms_variances_positive_and_learn():
    task = problem(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8, momentum=0.9), nn.Linear(8, 3)))
    places = range(0, 9000, 1000)
    simulation = simulate(Edge(), moving(*places, duration_s=40, roadside=places), problem=task)
    assert all((simulation.state_dict(node)["1.running_var"] > 0).all() for node in range(18))
    assert all(point["loss"] < simulation.curve[0]["loss"] for point in simulation.curve[2:])


def test_a_vehicle_between_two_servers_works_for_the_nearer():
    simulation = simulate(Edge(), moving(140, 160, duration_s=30, roadside=[0, 300]))
    uploads = rows(simulation, link="radio", content="model")
    assert {(row["sender"], row["receiver"]) for row in uploads if row["sender"] < 2} == {(0, 2), (1, 3)}


def test_a_model_of_the_lbchat_papers_size_is_trained_too():
    simulation = simulate(Edge(), moving(0, duration_s=120, roadside=[0]), radio={"model_mb": 52})
    assert rows(simulation, sender=0, content="model", outcome="delivered")


def test_blur_is_the_mean_over_the_exposure():
    images = torch.rand(2, 3, 4, 12)
    np.testing.assert_allclose(motion_blur(images, 5), uniform_filter1d(images, 5, mode="nearest"), atol=1e-6)
    halves = uniform_filter1d(images.repeat_interleave(2, -1), 4, mode="nearest")[..., 1::2]
    np.testing.assert_allclose(motion_blur(images, 2), halves, atol=1e-6)


def test_only_a_moving_vehicles_training_images_are_blurred():
    task = problem(lambda: nn.Sequential(nn.Flatten(), nn.Linear(128, 3)), shape=(8, 8, 2))
    pixels, movement = task.train.x.copy(), moving(0, lambda t: 12 * t, duration_s=5)
    sharp, blurred = (simulate(Local(), movement, problem=task, camera=CameraSettings(image_scale=s)) for s in (0, 0.3))
    assert [torch.equal(*pair) for pair in zip(sharp.trainer.weights, blurred.trainer.weights, strict=True)] == [
        True,
        False,
    ]
    np.testing.assert_array_equal(task.train.x, pixels)


def test_the_built_in_scenario_learns_and_reports_its_energy():
    result = fleetlearn.run("edge", set={"duration": 150, "world.vehicles": 12, "task.split": "iid"})
    assert (result.method, result.energy_j) == ("edge", result.curve[-1]["energy_j"])
    assert result.loss < result.curve[0]["loss"]
    assert "Accuracy against energy" in (result.out / "report.html").read_text()


def test_servers_go_on_when_the_wire_breaks_under_a_change():
    movement = moving(0, duration_s=20, roadside=[0, 1000])
    movement = dataclasses.replace(movement, outages=[Outage(links=[[0, 1]], start_s=12)])
    simulation = simulate(Edge(), movement, radio={"backhaul_mbps": 0.1})
    assert [row["outcome"] for row in rows(simulation, link="wire")] == ["left"]
    assert rows(simulation, sender=1, receiver=0, content="model")[-1]["start_s"] >= 12


def test_what_a_vehicle_of_another_method_broadcasts_is_ignored():
    async def script(node):
        for message in (1000 + await node.weights(), (torch.ones(2), None)) * 5:
            await fleetlearn.next_round(node, 1)
            await node.silence()
            await node.broadcast(message)

    prepared = setup(Edge(), moving(0, 10, duration_s=12, roadside=[0]), nodes={1: {"method": Script(script=script)}})
    simulation = run(prepared)
    assert rows(simulation, sender=1, receiver=2, content="model", outcome="delivered")
    assert simulation.trainer.weights.abs().max() < 10
