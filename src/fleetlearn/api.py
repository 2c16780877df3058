"""The Python interface. It does all that the command line does.

Imports that bring in PyTorch wait until the scenario is known to be sound, so that mistakes are refused at once.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleetlearn import defaults
from fleetlearn.closed_loop.scores import DriveScore
from fleetlearn.experiment.drafts import claimed, out_folder
from fleetlearn.experiment.execution import Execution
from fleetlearn.experiment.folder import Identity, read_runs
from fleetlearn.experiment.loading import Source
from fleetlearn.experiment.plan import Planned, plan, plan_one, points
from fleetlearn.experiment.results import Result
from fleetlearn.files import PathLike, whole_path
from fleetlearn.progress import Progress, silent

if TYPE_CHECKING:
    from fleetlearn.node import Method
    from fleetlearn.sim.simulation import Simulation

type MethodLike = str | Method | type[Method]

log = logging.getLogger(__name__)


def run(
    scenario: PathLike = defaults.SCENARIO,
    method: MethodLike | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    jobs: int | None = None,
    resume: bool = False,
    rerun_changed: bool = False,
    checkpoint_s: float = defaults.CHECKPOINT_S,
    progress: Progress = silent,
) -> Result:
    """Run one method on one seed, and write its folder and report.

    `scenario` is a TOML file or a built-in name, and `set` overrides its dotted keys. `method` is by default the
    scenario's. `jobs` is the number of cores to use, and changes no number. If `out` already holds this very run,
    that is returned. With `resume`, an unfinished one goes on from its last checkpoint. If a file that the stored
    run read has changed, `InputError` names it, unless `rerun_changed` is True: the run is then archived and rerun.
    """
    how = Execution(jobs, resume, checkpoint_s, rerun_changed=rerun_changed)
    planned = plan_one(scenario, set or {}, method, seed, out_folder(out, resume))
    return _make([planned], planned.folder, how, progress)[0]


def compare(
    scenario: PathLike = defaults.SCENARIO,
    methods: str | Sequence[MethodLike] = defaults.METHODS,
    *,
    set: Mapping[str, Any] | None = None,
    seeds: int | Iterable[int] = 1,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    out: PathLike | None = None,
    jobs: int | None = None,
    ray: bool | str = False,
    resume: bool = False,
    rerun_changed: bool = False,
    checkpoint_s: float = defaults.CHECKPOINT_S,
    score: str | None = None,
    target: float | None = None,
    progress: Progress = silent,
) -> list[Result]:
    """Run each method on each seed, for each combination of the `sweep`'s values. Results come in that order.

    A number of `seeds` means 0 up to one less. Runs that `out` already holds are not made again. One that fails
    has an `error` in its result, and does not stop the others. `ray` is True for a local cluster, or an address.
    With `rerun_changed`, stored runs whose files or library versions have changed are archived and rerun.
    """
    if isinstance(methods, str):
        methods = [name for name in methods.split(",") if name.strip()]
    how, folder = Execution(jobs, resume, checkpoint_s, ray, rerun_changed), out_folder(out, resume)
    runs = plan(points(scenario, set or {}, sweep or {}), methods, seeds, folder)
    return _make(runs, folder, how, progress, score=score, target=target)


def rehearse(
    scenario: PathLike = defaults.SCENARIO,
    method: MethodLike | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    jobs: int | None = None,
    resume: bool = False,
    rerun_changed: bool = False,
    progress: Progress = silent,
) -> Result:
    """As `run`, with each node a process that runs the live runtime. It keeps no checkpoints to `resume` from."""
    how = Execution(jobs, resume, rerun_changed=rerun_changed)
    planned = plan_one(scenario, set or {}, method, seed, out_folder(out, resume))
    from fleetlearn.deployment.config import check_live
    from fleetlearn.rehearsal.conductor import Rehearsal

    check_live(planned.entry)

    def add_runtime(identity: Identity) -> Identity:
        return replace(identity, method=f"{identity.method}, {Rehearsal.runtime}")

    released = planned.released and planned.released._replace(identity=add_runtime(planned.released.identity))
    planned = replace(planned, identity=add_runtime(planned.identity), released=released)
    return _make([planned], planned.folder, how, progress, Rehearsal)[0]


def enrol(
    fleet: PathLike,
    names: Sequence[str],
    *,
    data: PathLike | None = None,
    role: str = defaults.ROLE,
    days: float = defaults.CERTIFICATE_DAYS,
    set: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Make a folder in `fleet` for each real node, and return them. A name that is there already gets a new key.

    A new fleet needs `data`, samples like the nodes' own, and what it is `set` holds for later nodes too.
    """
    from fleetlearn.deployment import enrolment

    example = None if data is None else str(whole_path(data))
    return enrolment.enrol(whole_path(fleet), names, example, role, days, set or {})


def revoke(fleet: PathLike, names: Sequence[str]) -> Path:
    """Revoke these nodes' certificates, and return the list that every other node must be given."""
    from fleetlearn.deployment import enrolment

    return enrolment.revoke(whole_path(fleet), names)


def run_node(config: PathLike) -> None:
    """Run one real node until SIGTERM or SIGINT. Call it from the main thread."""
    from fleetlearn.deployment.config import start

    start(whole_path(config))


def drive(
    folder: PathLike,
    *,
    routes: int = defaults.ROUTES,
    driver: str = defaults.DRIVER,
    route_seed: int = defaults.ROUTE_SEED,
    density: float = defaults.DENSITY,
    progress: Progress = silent,
) -> list[DriveScore]:
    """Have the models of each run in the folder drive so many routes of each task, and add that to the report.

    `driver` may instead be a yardstick, which is scored once: "expert", "blind" or "untrained". `density` is
    the dense task's traffic, as a multiple of the normal task's.
    """
    from fleetlearn.experiment.driving import DrivingTest, drive_run

    test, runs = DrivingTest(driver, routes, route_seed, density), read_runs(whole_path(folder))
    scores = [drive_run(run, test, progress) for run in (runs[:1] if test.is_yardstick else runs)]
    write_report(folder)
    return scores


def load(folder: PathLike) -> list[Result]:
    """The results in a folder that `run` or `compare` wrote."""
    return [stored.result for stored in read_runs(whole_path(folder))]


def tidy(folder: PathLike, *, score: str | None = None, target: float | None = None) -> dict[str, list[dict[str, Any]]]:
    """The tables `summary`, `runs`, `curves` and `nodes`, each as rows that `pandas.DataFrame` takes."""
    from fleetlearn.report import export, page

    return export.tidy(page.Report(whole_path(folder), score, target).summary)


def write_report(folder: PathLike, *, score: str | None = None, target: float | None = None) -> Path:
    """Write the folder's `report.html` from its stored results or its real nodes' folders, and return the path.

    Methods are judged by `score`, and by what it takes them to reach the `target` in it.
    """
    from fleetlearn.deployment.gathering import gather
    from fleetlearn.report.page import Report

    gather(whole_path(folder))
    report = Report(whole_path(folder), score, target)
    for note in report.version_notes:
        log.warning("%s", note)
    return report.write()


def export(folder: PathLike, *, score: str | None = None, target: float | None = None) -> list[Path]:
    """Write the report's charts as PDF and SVG, and its tables as CSV and LaTeX, and return the paths."""
    from fleetlearn.report import export, page

    return export.export(page.Report(whole_path(folder), score, target))


def init(scenario: PathLike = defaults.SCENARIO, path: PathLike = defaults.SCENARIO_FILE) -> Path:
    """Write a commented scenario file to edit, and return its path. An existing file is left alone."""
    source = Source(scenario, {})
    source.scenario()
    from fleetlearn.experiment.template import write_template

    write_template(source.values, whole_path(path))
    return whole_path(path)


def list_methods() -> list[dict[str, Any]]:
    """Each built-in or installed method's `name`, `summary` and `settings` (`name`, `default`, `description`)."""
    from fleetlearn import plugins
    from fleetlearn.methods import BUILT_IN

    installed = {name: plugins.load(name, "method") for name in plugins.installed("method")}
    return [
        {
            "name": name,
            "summary": kind.__doc__ or "",
            "settings": [
                {"name": key, "default": field.default, "description": field.description or ""}
                for key, field in kind.model_fields.items()
            ],
        }
        for name, kind in (BUILT_IN | installed | BUILT_IN).items()
    ]


def _make(
    runs: list[Planned],
    folder: Path,
    how: Execution,
    progress: Progress,
    runtime: type[Simulation] | None = None,
    score: str | None = None,
    target: float | None = None,
) -> list[Result]:
    from fleetlearn.experiment.comparison import Comparison
    from fleetlearn.experiment.released_defaults import apply_released_defaults

    if not how.rerun_changed:
        runs = apply_released_defaults(runs, how.resume)
    with claimed(folder, runs, how.rerun_changed):
        results = Comparison(runs, progress, score, is_single_run=runs[0].folder == folder).make(how, runtime)
        if any(result.error is None for result in results):
            write_report(folder, score=score, target=target)
    return results
