import numpy as np
import pytest
import torch

from fleetlearn.progress import silent
from fleetlearn.tasks.driving.frames import model_inputs
from fleetlearn.tasks.driving.ground import Ground
from fleetlearn.tasks.driving.hazards import add_hazards
from fleetlearn.tasks.driving.patches import Patches
from fleetlearn.tasks.driving.task import driving_task
from fleetlearn.tasks.driving.view import CHANNELS, FULL_SIZE, SMALL, render
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.world.maps import open_map
from fleetlearn.world.roads import Roads
from fleetlearn.world.scene import COMMANDS, Scene
from fleetlearn.world.settings import WorldSettings
from tests.fleets import moving

NOTHING = np.empty((0, 5))


@pytest.fixture(scope="module")
def task():
    return driving_task(TaskSettings(drive_s=60), WorldSettings(), 0, silent)(moving(*[0] * 8))


@pytest.fixture(scope="module")
def ground():
    return Ground(Roads(open_map("town").network))


def plane(views, name):
    return views >> CHANNELS.index(name) & 1 > 0


@pytest.mark.parametrize("grid", [SMALL, FULL_SIZE])
def test_boxes_cover_the_pixels_that_a_plain_test_of_every_pixel_finds(ground, grid):
    random = np.random.default_rng(0)
    poses = random.uniform((480, 480, -4), (520, 520, 4), (5, 3))
    boxes = random.uniform((460, 460, -4, 3, 1.5), (540, 540, 4, 14, 2.5), (60, 5))
    views = render(ground, grid, poses, [Scene(boxes, NOTHING, NOTHING)] * 3, [poses[:, :2]] * 3)

    rows, columns = (np.mgrid[: grid.side, : grid.side] + 0.5) * 32 / grid.side
    for (x, y, heading), view in zip(poses, views, strict=True):
        centres = x + 1j * y + ((28 - rows) + 1j * (16 - columns)) * np.exp(1j * heading)
        local = (centres[..., None] - boxes[:, 0] - 1j * boxes[:, 1]) * np.exp(-1j * boxes[:, 2])
        expected = ((abs(local.real) <= boxes[:, 3] / 2) & (abs(local.imag) <= boxes[:, 4] / 2)).any(2)
        assert expected.any()
        np.testing.assert_array_equal(plane(view, "vehicles"), expected)


def test_a_car_sees_neither_itself_nor_stop_lines_for_others(ground):
    pose = np.array([[500.0, 500, 0]])
    cars = np.array([[500, 500, 0, 4.5, 1.8]])
    lines = np.array([[510.5, 500, 0.05, 1.2, 3.5], [520.5, 500, np.pi, 1.2, 3.5]])
    (view,) = render(ground, SMALL, pose, [Scene(cars, NOTHING, lines)] * 3, [pose[:, :2]] * 3)
    assert not plane(view, "vehicles").any()
    assert set(plane(view, "stop lines").nonzero()[0]) == {17}


def test_each_vehicle_logs_two_frames_a_second_and_every_channel_shows_something(task):
    assert [len(frames) for frames in task.holdings] == [120] * 8
    assert sorted(np.concatenate(task.holdings)) == list(range(len(task.problem.train.views)))
    assert all(plane(task.problem.test.views, name).any() for name in CHANNELS)


def test_waypoints_lie_on_the_views_centre_lines_and_follow_speed_and_command(task):
    test = task.problem.test
    ahead, left = test.waypoints[:, -1].T
    frames = np.arange(len(ahead))
    under = test.views[frames, np.floor(28 - ahead).astype(int), np.floor(16 - left).astype(int)]
    assert plane(under, "road").mean() > 0.99
    assert np.abs(test.waypoints[:, 0, 0] - 0.5 * test.speeds_mps).mean() < 0.15
    sideways = {name: left[(test.groups == n) & (ahead > 3)].mean() for n, name in enumerate(COMMANDS)}
    assert sideways["left"] > 1 > abs(sideways["straight"]) > -1 > sideways["right"]


def test_training_frames_are_disturbed_and_test_frames_are_not(task):
    def speed_errors(store):
        return np.abs(2 * np.linalg.norm(store.waypoints[:, 0], axis=1) - store.speeds_mps)

    assert (speed_errors(task.problem.test) > 1.5).mean() < 0.02 < 0.2 < (speed_errors(task.problem.train) > 1.5).mean()


def test_the_model_reads_the_channels_and_uses_the_commands_own_head(task):
    (view, speed, command), _ = task.problem.test.batch(np.arange(4))
    planes = model_inputs(view.numpy(), speed.numpy(), command.numpy(), packed=False)[0]
    np.testing.assert_array_equal(planes[:, 1], plane(task.problem.test.views[:4], CHANNELS[1]))
    outputs = [task.problem.model(view, speed, torch.full_like(command, n)) for n in range(2)]
    assert outputs[0].shape == (4, 5, 2)
    assert not torch.allclose(*outputs)


@pytest.mark.parametrize("models", [1, 3])
def test_the_look_up_layer_is_a_convolution_of_the_unpacked_view(models):
    torch.manual_seed(0)
    views = torch.randint(256, (2 * models, 32, 32), dtype=torch.uint8)
    weight, bias = torch.randn(models, 16, 8, 16, requires_grad=True), torch.randn(models, 16, requires_grad=True)
    ours = torch.func.functional_call(Patches(), {"weight": weight, "bias": bias}, views)

    planes = (views[:, None] >> torch.arange(8)[:, None, None] & 1).float()
    kernels = weight.view(models, 4, 4, 8, 16).permute(0, 4, 3, 1, 2)
    parts = [torch.conv2d(*part, stride=4) for part in zip(planes.chunk(models), kernels, bias, strict=True)]
    plain = torch.cat(parts).relu().permute(0, 2, 3, 1).flatten(1)
    pull = torch.randn_like(plain)
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each, [weight, bias], pull) for each in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_a_car_stops_short_of_what_is_drawn_in_its_way_and_passes_what_is_beside_it():
    paths = np.tile(np.column_stack([3.0 * np.arange(40), np.zeros(40)]), (600, 1, 1))
    views, waypoints = np.zeros((600, 32, 32), np.uint8), paths[:, 1:6].copy()
    add_hazards(views, SMALL, waypoints, paths, np.random.default_rng(0))

    seen, reach_m = plane(views, "pedestrians") | plane(views, "vehicles"), waypoints[:, -1, 0]
    in_lane, near_lane = seen[:, :, 15:17].any((1, 2)), seen[:, :, 14:18].any((1, 2))
    nearest_m = 27.5 - np.where(seen.any(2), np.arange(32), 0).max(1)
    is_still = (plane(views, "pedestrians") == plane(views, "pedestrians 1 s ago")).all((1, 2))
    waiting = seen.any((1, 2)) & ~near_lane & is_still
    assert min(in_lane.sum(), waiting.sum()) > 5
    assert (reach_m[in_lane] <= np.maximum(0, nearest_m[in_lane] - 2.25)).mean() > 0.97
    assert (reach_m[waiting | ~seen.any((1, 2))] == 15).all()
    assert not waypoints[..., 1].any()
