"""`report.html`: one file that opens offline."""

from pathlib import Path
from typing import Any

import jinja2
import tomli_w
from plotly.offline import get_plotlyjs

from fleetlearn.errors import InputError
from fleetlearn.experiment.folder import REPORT, read_drives, read_failures, read_runs
from fleetlearn.experiment.versions import describe_mixed_versions, summarise_versions
from fleetlearn.files import replacing
from fleetlearn.report.charts import charts
from fleetlearn.report.drives import drive_section, label_sweep_point
from fleetlearn.report.overview import sweep_charts, transfer_charts
from fleetlearn.report.replay import replay_section
from fleetlearn.report.statistics import by_point
from fleetlearn.report.summary import Summary
from fleetlearn.report.units import unit_charts

_MOST_POINTS_WITH_CURVES = 36


class Report:
    """What a folder's stored runs show."""

    def __init__(self, folder: Path, score: str | None = None, target: float | None = None) -> None:
        self.folder, self._runs = folder, read_runs(folder)
        versions = {(run.result.method, run.identity.method_family) for run in self._runs}
        if len({run.identity.family for run in self._runs}) > 1 or len(versions) > len(dict(versions)):
            raise InputError(
                f"{folder} holds runs of different scenarios or method settings, which one report cannot compare. "
                "Name one run's folder."
            )
        self.version_notes = describe_mixed_versions(self._runs)
        self.summary = Summary([*(run.result for run in self._runs), *read_failures(folder)], score, target)
        self._points = dict(list(by_point(self.summary.results).items())[:_MOST_POINTS_WITH_CURVES])

    def charts(self) -> list[dict[str, Any]]:
        """Those of one point of a sweep have its number as `point`."""
        found = sweep_charts(self.summary) if len(self._points) > 1 else []
        score, units_learn = self.summary.judge.score, self._runs[0].scenario["world"]["learners"] == "rsus"
        for number, (point, results) in enumerate(self._points.items()):
            own = charts(results, score) + transfer_charts(results) + unit_charts(results, score, units_learn)
            found += [chart | {"point": number, "at": point} for chart in own]
        return found

    def write(self) -> Path:
        first, results = self._runs[0], self.summary.results
        methods = {name: table for run in self._runs[::-1] for name, table in run.scenario["methods"].items()}
        scenario = first.scenario | {"methods": dict(sorted(methods.items()))}
        task, place = scenario["task"]["name"], scenario["world"].get("trace") or scenario["world"]["map"]
        drives = [
            label_sweep_point(point, score)
            for point, runs in by_point(results).items()
            for run in runs
            for score in read_drives(run.out)
        ]
        write_page(
            self.folder / REPORT,
            "runs.html",
            title=f"fleetlearn: {Path(task).name} on {Path(place).name}",
            task=task,
            verdicts=self.summary.verdicts(),
            tables=self.summary.tables(),
            notes=[*self.version_notes, *self.summary.notes()],
            points=list(self._points),
            charts=self.charts(),
            fleet=replay_section(results) if results[0].runtime != "devices" else None,
            drives=drive_section(drives),
            scenario=tomli_w.dumps(scenario),
            versions=summarise_versions(self._runs),
        )
        return self.folder / REPORT


def write_page(path: Path, template: str, **content: object) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("fleetlearn.report"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.get_template(template).render(content, plotly=get_plotlyjs())
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")
