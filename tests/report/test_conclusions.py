"""The headline, the cost of a target and the driving intervals."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import fleetlearn
from fleetlearn import Result
from fleetlearn.cli.display import show_drives
from fleetlearn.closed_loop.scores import TASKS, DriveScore
from fleetlearn.report.drives import pooled_success
from fleetlearn.report.summary import Summary


def create_result(method, seed, losses, schedule="constant", **fields):
    """Return a result with a curve point every 10 s and 100 bytes, in a directory that stores its `schedule`."""
    Path(schedule).mkdir(exist_ok=True)
    Path(schedule, "scenario.toml").write_text(f'training.schedule = "{schedule}"')
    curve = [{"time_s": 10 * index, "loss": loss, "bytes_sent": 100 * index} for index, loss in enumerate(losses)]
    fields |= {"curve": curve, "simulated_s": curve[-1]["time_s"], "tenths": {"loss": None}, "out": Path(schedule)}
    return Result(method=method, seed=seed, loss=losses[-1], **fields)


def summarise_final_losses(**losses_by_method):
    """Each argument lists a method's final loss by seed, with None for a seed that it lacks."""
    return Summary(
        [
            create_result(method, seed, [20, loss])
            for method, losses in losses_by_method.items()
            for seed, loss in enumerate(losses)
            if loss is not None
        ]
    )


def create_drive_score(arrivals, seed=0):
    outcomes = {task: ["arrived" if has_arrived else "too_slow" for has_arrived in arrivals] for task in TASKS}
    return DriveScore(driver="models", method="good", seed=seed, route_seed=0, density=1, outcomes=outcomes, replay={})


def test_headline_requires_significant_lead_over_every_method():
    losses = {"top": [1, 2, 3], "second": [1.5, 2.51, 3.49]}
    assert summarise_final_losses(**losses).verdicts() == ["top is best. In loss it leads second by 0.500 ± 0.025."]
    assert summarise_final_losses(**losses).tables()["Results"][0]["against the best"] == "best"

    noisy = [0.5, 6, 3]
    interval = stats.ttest_rel(noisy, losses["top"]).confidence_interval()
    summary = summarise_final_losses(**losses, noisy=noisy)
    assert interval.low < 0
    assert summary.verdicts() == [
        "No method is significantly better than all others (paired 95% CI). "
        f"In loss, top leads noisy by 1.167 ± {(interval.high - interval.low) / 2:.3f}."
    ]
    assert summary.tables()["Results"][0]["against the best"] == "top mean"
    assert (summary.rows[0]["best"], summary.rows[0]["best_is_significant"]) == ("top", False)


@pytest.mark.parametrize(
    ("top", "other", "expected"),
    [
        ([1], [2], "top leads other by 1.000 on one seed"),
        ([1, 2], [1, 2], "top leads other by 0.000 ± 0.000"),
        ([1, 1, None], [None, None, 2], "top has no seed in common with other"),
        ([5, 6, 0], [4, 5, None], "top trails other by 1.000 ± 0.000"),
    ],
)
def test_headline_omits_best_without_positive_paired_interval(top, other, expected):
    (headline,) = summarise_final_losses(top=top, other=other).verdicts()
    assert expected in headline
    assert "best" not in headline


@pytest.mark.parametrize("schedule", ["decay", "cosine", "step"])
def test_target_cost_under_decay_is_shortest_complete_run(schedule):
    curves = {
        ("fast", 10): [9, 5],
        ("fast", 20): [9, 6, 4],
        ("fast", 40): [9, 7, 6, 3, 2],
        ("unstable", 20): [9, 1, 5],
    }
    results = [
        create_result(method, 0, losses, schedule, sweep={"duration": duration, "radio.range_m": 100})
        for (method, duration), losses in curves.items()
    ]
    results.append(create_result("fast", 0, [9, 1], schedule, sweep={"duration": 10, "radio.range_m": 500}))
    rows = Summary(results, target=4).tables()["To reach loss 4.000"]
    assert [list(row.values()) for row in rows] == [
        ["fast", "10", "100", "never", "never"],
        ["fast", "20", "100", "≤ 20 s", "≤ 200 B"],
        ["unstable", "20", "100", "never", "never"],
        ["fast", "40", "100", "≤ 20 s", "≤ 200 B"],
        ["fast", "10", "500", "≤ 10 s", "≤ 100 B"],
    ]


def test_target_cost_on_devices_ignores_stored_schedule():
    (row,) = Summary([create_result("a", 0, [9, 5, 1], "decay", runtime="devices")], target=4).rows
    assert row["time_s_to_target"] == 12.5


def test_target_cost_follows_schedule_of_stored_run(small):
    sweep = {"training.schedule": ["constant", "decay"]}
    _, decaying = fleetlearn.compare(methods="gossip", set=small, sweep=sweep, out="out", jobs=1)
    constant_row, decaying_row = fleetlearn.tidy("out", target=0.6)["summary"]
    assert 0 < constant_row["time_s_to_target"] < 20
    assert (decaying_row["time_s_to_target"], decaying_row["bytes_sent_to_target"]) == (20, decaying.bytes_sent)


def test_driving_interval_combines_route_and_seed_margins():
    wilson = stats.binomtest(140, 200).proportion_ci(method="wilson")
    identical = [create_drive_score(np.arange(200) < 140)] * 3
    assert pooled_success(identical, "dense") == pytest.approx((0.7, *wilson))

    seed_margin = stats.ttest_1samp([0.6, 0.7, 0.8], 0).confidence_interval().high - 0.7
    low_margin, high_margin = np.hypot(np.array(wilson) - 0.7, seed_margin)
    varying = [create_drive_score(np.arange(200) < count) for count in (120, 140, 160)]
    assert pooled_success(varying, "dense") == pytest.approx((0.7, 0.7 - low_margin, 0.7 + high_margin))


@pytest.mark.parametrize(("seed_std", "route_std"), [(0, 2), (1, 0), (1, 1)])
def test_driving_interval_covers_true_rate(seed_std, route_std):
    """Seed and route effects are symmetric on the logit scale, so the true rate is 0.5."""
    rng, trial_count, covered_count = np.random.default_rng(0), 400, 0
    for _ in range(trial_count):
        logits = rng.normal(0, seed_std, (5, 1)) + rng.normal(0, route_std, 200) + rng.logistic(size=(5, 200))
        _, low, high = pooled_success([create_drive_score(row) for row in (logits > 0).tolist()], "dense")
        covered_count += low <= 0.5 <= high
    assert covered_count >= stats.binom.ppf(0.001, trial_count, 0.95)


def test_terminal_does_not_pool_sweep_points_as_seeds(capsys):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", "runs")
    show_drives([create_drive_score([True] * 10), create_drive_score([False] * 10)], Path("runs"))
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "methods.good.groups" in line]
    assert [row[3:6] for row in rows[:2]] == [["1", "100", "(72-100)"], ["2", "0", "(0-28)"]]
