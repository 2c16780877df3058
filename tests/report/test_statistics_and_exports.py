import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from scipy import stats

import fleetlearn
from fleetlearn import Result
from fleetlearn.closed_loop.scores import TASKS, DriveScore
from fleetlearn.methods import Gossip
from fleetlearn.report.charts import chart
from fleetlearn.report.drawing import draw
from fleetlearn.report.summary import Summary
from tests.fleets import save_trace

FORMAT_1 = Path(__file__).parents[1] / "stored" / "format-1"
NAMES = ["<script>", "=1+1", "a_b & 5%"]


def result(method, seed, *losses, **more):
    curve = [{"time_s": 10 * n, "loss": loss, "bytes_sent": 100 * n} for n, loss in enumerate(losses)]
    tenths = {"loss": losses[-1] and [losses[-1] - 1, losses[-1] + 1]}
    return Result(method=method, seed=seed, loss=losses[-1], curve=curve, tenths=tenths, out=Path(), **more)


def test_intervals_and_paired_differences_are_scipys():
    good, poor = [2.0, 5.0, 3.5, 9.0], [2.4, 5.3, 4.1, 9.2]
    results = [
        result(name, seed, 20, loss) for name, own in (("good", good), ("poor", poor)) for seed, loss in enumerate(own)
    ]
    summary = Summary([*results[:4], *results[:3:-1], result("ceiling", 0, 20, 1.5, ideal=True)])
    first, second, _ = summary.rows
    interval, paired = (
        stats.ttest_1samp(good, 0).confidence_interval(),
        stats.ttest_rel(poor, good).confidence_interval(),
    )
    assert (first["loss"] - first["loss_ci95"], first["loss"] + first["loss_ci95"]) == pytest.approx(interval)
    assert (second["difference"] - second["difference_ci95"], second["best"]) == (pytest.approx(paired.low), "good")
    assert first["worst_tenth"] == first["loss"] + 1
    assert summary.verdicts() == ["good is best. In loss it leads poor by 0.375 ± 0.272."]


def test_the_cost_of_a_target_is_interpolated_and_a_method_that_misses_it_says_so():
    results = [
        result("fast", 0, 9, 5, 1),
        result("fast", 1, 9, 8, 7),
        result("slow", 0, 9, 8, 7),
        result("lost", 0, 9, 8, None),
    ]
    tables = Summary(results, target=4).tables()
    assert [list(row.values()) for row in tables["To reach loss 4.000"]] == [
        ["fast", "1 of 2", "12 s", "125 B"],
        ["slow", "0 of 1", "never", "never"],
        ["lost", "0 of 1", "never", "never"],
    ]
    assert tables["Results"][2]["loss"] == "diverged"


def test_names_stay_text_in_csv_latex_and_figures(small):
    trace = save_trace(Path("names.xml"), dict.fromkeys(("&lt;script&gt;", "=1+1", "a_b &amp; 5%"), (0, 20, 0)))
    methods = [type(name, (Gossip,), {"__module__": __name__}) for name in NAMES]
    fleetlearn.compare(methods=methods, set=small | {"world.trace": trace}, out="out", jobs=1)
    written = fleetlearn.export("out")

    nodes = list(csv.DictReader(Path("out/tables/nodes.csv").read_text().splitlines()))
    assert {row["method"] for row in nodes} == {row["name"] for row in nodes} == {"<script>", "'=1+1", "a_b & 5%"}
    assert set(pd.DataFrame(fleetlearn.tidy("out")["nodes"])["name"]) == set(NAMES)
    rows = Path("out/tables/results.tex").read_text().splitlines()[5:8]
    assert [row.split(" & ")[0] for row in rows] == [r"\textless{}script\textgreater{}", "=1+1", r"a\_b \& 5\%"]
    assert set(NAMES) < set(ElementTree.parse("out/figures/accuracy-against-time.svg").getroot().itertext())
    assert all(path.read_bytes().startswith(b"%PDF") for path in written if path.suffix == ".pdf")
    assert len(fleetlearn.compare(methods=methods, set=small | {"world.trace": trace}, out="out")) == 3


def test_a_folder_of_format_1_opens_whole():
    shutil.copytree(FORMAT_1, "stored")
    results = fleetlearn.load("stored")
    assert [(each.method, each.sweep, each.nodes) for each in results] == [
        ("good", {"methods.good.groups": count}, 3) for count in (1, 2)
    ]
    assert results[0].weights(2)["weight"].shape == (3, 6)
    tables = {name: pd.DataFrame(rows) for name, rows in fleetlearn.tidy("stored").items()}
    by_run = tables["nodes"].groupby("methods.good.groups")["loss"].mean()
    assert by_run.tolist() == pytest.approx([each.loss for each in results]) == tables["runs"]["loss"].tolist()
    assert tables["curves"]["time_s"].tolist() == [0, 3, 5] * 2
    assert "Groups over time" in fleetlearn.write_report("stored").read_text()
    assert Path("stored/figures/final-accuracy-against-methods-good-groups.pdf").absolute() in fleetlearn.export(
        "stored"
    )


def test_a_band_on_a_linear_axis_is_the_whole_interval():
    runs = [result("a", seed, 1, 1) for seed in range(3)]
    for run, error in zip(runs, (1, 2, 3), strict=True):
        run.curve[-1]["error"] = error
    _, band = chart({"a": runs}, "time_s", "error")["data"]
    assert sorted(band["y"]) == pytest.approx(stats.ttest_1samp([1, 2, 3], 0).confidence_interval(), rel=1e-4)


def test_a_yardstick_in_a_sweep_says_at_which_point_it_drove():
    shutil.copytree(FORMAT_1, "runs")
    outcomes = {task: ["arrived"] for task in TASKS}
    score = DriveScore(driver="expert", method="good", seed=0, route_seed=0, density=1, outcomes=outcomes, replay={})
    (fleetlearn.load("runs")[0].out / "drive-expert.json").write_text(score.model_dump_json())
    assert "<td>expert, methods.good.groups = 1</td>" in fleetlearn.write_report("runs").read_text()


def test_exported_log_axis_has_labels_within_narrow_range():
    draw(chart({"a": [result("a", 0, 0.9, 0.8)]}, "time_s", "loss"), Path("narrow.svg"))
    labels = ElementTree.parse("narrow.svg").getroot().itertext()
    assert sum(label.startswith("0.8") for label in labels) >= 2
