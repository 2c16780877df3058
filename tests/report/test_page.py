import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import fleetlearn
from fleetlearn.methods import Gossip
from tests.fleets import save_trace, trace_text

TAGGED = "<img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")


@pytest.fixture
def opened():
    """Opens a report, and afterwards holds that it asked for nothing else and raised no error."""
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)

        def show(folder):
            page.goto(Path(folder, "report.html").absolute().as_uri())
            page.wait_for_selector(".chart .legendtext")
            return page

        yield show
    assert (len(set(requests)), errors) == (1, [])


@pytest.fixture(scope="module")
def sweep_directory(small, tmp_path_factory):
    """Four runs of stationary vehicles. The markers of `lower` and `upper` overlap, and `under` and `over` coincide."""
    directory = tmp_path_factory.mktemp("sweep")
    positions = {"south": 0, "lower": 500, "upper": 510, "under": 1040, "over": 1040}
    trace = directory / "fcd.xml"
    trace.write_text(trace_text({name: (0, 20, y) for name, y in positions.items()}, speed_mps=0))
    settings = {key: value for key, value in small.items() if key != "world.rsus"} | {"world.trace": str(trace)}
    fleetlearn.compare(
        methods="local,gossip", set=settings, sweep={"duration": [10, 20]}, out=directory / "out", jobs=1
    )
    return directory / "out"


def test_the_report_draws_its_curves_table_and_fleet_and_names_stay_text(small, opened):
    vehicles = {"&lt;/script&gt;&lt;script&gt;alert(1)": (0, 20, 0), "b": (0, 20, 50), "late": (10, 20, 90)}
    settings = small | {"radio.model_mb": 2, "world.trace": save_trace(Path("fcd.xml"), vehicles)}
    methods = ["local", "lbchat", type(TAGGED, (Gossip,), {"__module__": __name__})]
    results = fleetlearn.compare(methods=methods, set=settings, out="out", jobs=1)
    page = opened("out")

    rows = {row.split("\t")[0]: row for row in page.locator("#summary tbody tr").all_inner_texts()}
    first = page.locator(".chart").first
    assert set(rows) == set(first.locator(".legendtext").all_text_contents()) == {"local", "lbchat", TAGGED}
    assert f"{results[1].accuracy:.1%}" in rows["lbchat"]
    assert "charged 2 MB on air" in page.inner_text("body")
    drawn = page.evaluate("[...document.querySelectorAll('.chart')].map(chart => chart.data)")
    against_time, against_bytes = (next(t for t in chart if t["name"] == "lbchat") for chart in drawn[:2])
    assert against_time["y"] == [point["accuracy"] for point in results[1].curve]
    assert against_bytes["x"] == [point["bytes_sent"] or None for point in results[1].curve]

    assert first.locator(".scatterlayer .js-line").count() == 3
    first.locator(".legendtoggle").first.click()
    page.wait_for_function("document.querySelector('.chart').querySelectorAll('.scatterlayer .js-line').length === 2")

    seen = []
    for moment in ("5", "15"):
        page.fill("#time", moment)
        seen.append((page.inner_text("#clock"), page.evaluate("document.getElementById('fleet').toDataURL()")))
    assert re.fullmatch("5 s: 2 nodes, [1-9] links", seen[0][0]) and seen[1][0].startswith("15 s: 3 nodes")
    assert seen[0][1] != seen[1][1]
    page.get_by_role("button", name="Play").click()
    page.wait_for_function("document.getElementById('clock').value.startsWith('20 s')")


def test_a_sweep_is_plotted_and_its_curves_are_chosen_by_point(small, opened):
    results = fleetlearn.compare(methods="local", set=small, sweep={"duration": [10, 20]}, seeds=3, out="out", jobs=1)
    page = opened("out")
    (swept,) = page.evaluate("document.querySelector('.chart').data")
    assert swept["x"] == [10, 20]
    assert swept["y"][1] == pytest.approx(sum(result.accuracy for result in results[3:]) / 3)
    page.select_option("#point", "duration = 20")
    assert page.locator("[data-point]:visible .chart").first.evaluate("chart => chart.data[0].x") == [0, 10, 20]


def test_selectors_match_displayed_run_after_back_navigation(sweep_directory, opened):
    page = opened(sweep_directory)
    page.select_option("#point", "duration = 20")
    page.get_by_label("Run").select_option("gossip, duration = 20, seed 0")
    page.fill("#time", "9")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_selector(".chart .legendtext")

    curve_end_s = page.locator("[data-point]:visible .chart").first.evaluate("chart => chart.data[0].x.at(-1)")
    assert page.input_value("#point") == f"duration = {curve_end_s:g}"
    assert f"duration = {page.get_attribute('#time', 'max')}," in page.get_by_label("Run").input_value()
    assert page.inner_text("#clock").startswith(f"{page.input_value('#time')} s")


def test_hover_names_nearest_of_overlapping_vehicles(sweep_directory, opened):
    canvas = opened(sweep_directory).locator("#fleet")

    def get_hovered_names(y_m):
        canvas.hover(position={"x": 380, "y": 540 - y_m / 2})  # 2 m for each CSS pixel
        return [line.partition(":")[0] for line in canvas.get_attribute("title").splitlines()]

    expected = {496: ["lower"], 500: ["lower"], 510: ["upper"], 516: ["upper"], 700: [], 1040: ["over", "under"]}
    assert {y_m: get_hovered_names(y_m) for y_m in expected} == expected


def test_zoomed_axes_keep_distinct_tick_labels(sweep_directory, opened):
    page = opened(sweep_directory)

    def get_tick_labels(chart):
        return [chart.locator(f".{axis}tick text").all_text_contents() for axis in "xy"]

    for title in ("accuracy against duration", "Accuracy against bytes", "Loss against time"):
        chart = page.locator("section:visible", has_text=title).locator(".chart").first
        chart.scroll_into_view_if_needed()
        initial_labels = get_tick_labels(chart)
        for _ in range(2):
            area = chart.locator(".nsewdrag").bounding_box()
            page.mouse.move(area["x"] + 0.4 * area["width"], area["y"] + 0.4 * area["height"])
            page.mouse.down()
            page.mouse.move(area["x"] + 0.55 * area["width"], area["y"] + 0.55 * area["height"], steps=2)
            page.mouse.up()
        for labels, initial in zip(get_tick_labels(chart), initial_labels, strict=True):
            assert labels != initial and len(labels) == len(set(labels)) >= 3, title
    chart.evaluate("chart => Plotly.relayout(chart, {'xaxis.autorange': true, 'yaxis.autorange': true})")
    assert get_tick_labels(chart) == initial_labels

    bar_chart = page.locator("section:visible", has_text="How transfers").locator(".chart")
    bar_chart.evaluate("chart => Plotly.relayout(chart, {'xaxis.range': [0.1, 0.3]})")
    assert get_tick_labels(bar_chart)[0] == ["gossip"]
