"""`run`, `rehearse`, `compare`, `report` and `drive`."""

from pathlib import Path
from typing import Annotated

import typer

from fleetlearn import defaults
from fleetlearn.cli import display, options
from fleetlearn.cli.progress import working

Scenario = Annotated[str, typer.Argument(help="A TOML file, or a built-in scenario: city, demo, edge or roadside.")]
MethodName = Annotated[
    str | None,
    typer.Option(metavar="M", help="A name from `methods`, or file.py:ClassName. By default, the scenario's."),
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a scenario key. May be repeated.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Fixes traffic, data and starting weights.")]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. By default, a new folder in runs/.")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that run or compare wrote.")]
Jobs = Annotated[int | None, typer.Option(metavar="N", help="Cores to use; all by default. It changes no number.")]
Resume = Annotated[bool, typer.Option("--resume", help="Let unfinished runs in --out go on from their checkpoints.")]
RerunChanged = Annotated[
    bool, typer.Option("--rerun-changed", help="Archive and rerun stored runs whose files or libraries have changed.")
]
CheckpointS = Annotated[float, typer.Option(metavar="S", help="Real seconds between a run's checkpoints.")]
Score = Annotated[str | None, typer.Option(metavar="NAME", help="What to judge by. By default, accuracy or else loss.")]
Target = Annotated[float | None, typer.Option(metavar="X", help="The score whose time, bytes and energy to show.")]


def run(
    scenario: Scenario = defaults.SCENARIO,
    method: MethodName = None,
    assignments: Set = None,
    seed: Seed = 0,
    out: Out = None,
    jobs: Jobs = None,
    resume: Resume = False,
    rerun_changed: RerunChanged = False,
    checkpoint_s: CheckpointS = defaults.CHECKPOINT_S,
    as_json: options.Json = False,
) -> None:
    """Run one method on one seed."""
    from fleetlearn import api

    with working() as progress:
        result = api.run(
            scenario,
            method,
            set=options.overrides(assignments),
            seed=seed,
            out=out,
            jobs=jobs,
            resume=resume,
            rerun_changed=rerun_changed,
            checkpoint_s=checkpoint_s,
            progress=progress,
        )
    display.show_result(result, as_json)


def rehearse(
    scenario: Scenario = defaults.SCENARIO,
    method: MethodName = None,
    assignments: Set = None,
    seed: Seed = 0,
    out: Out = None,
    jobs: Jobs = None,
    resume: Annotated[bool, typer.Option("--resume", help="As for run, but an unfinished one starts again.")] = False,
    rerun_changed: RerunChanged = False,
    as_json: options.Json = False,
) -> None:
    """Run one method on one seed, with each node a real process that talks TLS on loopback."""
    from fleetlearn import api

    with working() as progress:
        overrides = options.overrides(assignments)
        result = api.rehearse(
            scenario,
            method,
            set=overrides,
            seed=seed,
            out=out,
            jobs=jobs,
            resume=resume,
            rerun_changed=rerun_changed,
            progress=progress,
        )
    display.show_result(result, as_json)


def compare(
    scenario: Scenario = defaults.SCENARIO,
    methods: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help=f"With commas between; {','.join(defaults.METHODS)} by default."),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Run seeds 0 to N-1.")] = 1,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=V1,V2", help="Run at each value of a key. May be repeated.")
    ] = None,
    assignments: Set = None,
    out: Out = None,
    jobs: Jobs = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on a Ray cluster: a new local one, or HOST:PORT.")
    ] = None,
    resume: Resume = False,
    rerun_changed: RerunChanged = False,
    checkpoint_s: CheckpointS = defaults.CHECKPOINT_S,
    score: Score = None,
    target: Target = None,
    as_json: options.Json = False,
) -> None:
    """Run methods on the same traffic, data and starting weights."""
    from fleetlearn import api

    with working() as progress:
        results = api.compare(
            scenario,
            ",".join(methods) if methods else defaults.METHODS,
            set=options.overrides(assignments),
            seeds=seeds,
            sweep=options.sweeps(sweep),
            out=out,
            jobs=jobs,
            ray=ray == options.LOCAL_CLUSTER or ray or False,
            resume=resume,
            rerun_changed=rerun_changed,
            checkpoint_s=checkpoint_s,
            score=score,
            target=target,
            progress=progress,
        )
    if as_json:
        display.show_json([result.model_dump(mode="json") for result in results])
    else:
        display.show_results(results, results[0].out.parent, score, target)
    if any(result.error for result in results):
        raise typer.Exit(1)


def report(
    folder: Folder,
    score: Score = None,
    target: Target = None,
    export: Annotated[bool, typer.Option("--export", help="Also write PDF, SVG, CSV and LaTeX files.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write DIR/report.html again from stored results."""
    from fleetlearn import api

    path = api.write_report(folder, score=score, target=target)
    exported = api.export(folder, score=score, target=target) if export else []
    if as_json:
        display.show_json({"report": str(path)} | ({"exported": list(map(str, exported))} if export else {}))
        return
    display.show_results(api.load(folder), path.parent, score, target)
    for place in dict.fromkeys(file.parent for file in exported):
        print(f"Exported: {place}")


def drive(
    folder: Folder,
    routes: Annotated[
        int, typer.Option(metavar="N", help="Routes for each task, dealt in turn to the models.")
    ] = defaults.ROUTES,
    driver: Annotated[
        str, typer.Option(metavar="D", help="models, or a yardstick: expert, blind or untrained.")
    ] = defaults.DRIVER,
    route_seed: Annotated[
        int, typer.Option(metavar="N", help="Fixes the routes and the traffic.")
    ] = defaults.ROUTE_SEED,
    density: Annotated[
        float, typer.Option(metavar="X", help="Dense traffic, as a multiple of normal.")
    ] = defaults.DENSITY,
    as_json: options.Json = False,
) -> None:
    """Score a run's models by whether they get a car to its destination."""
    from fleetlearn import api

    with working() as progress:
        scores = api.drive(
            folder, routes=routes, driver=driver, route_seed=route_seed, density=density, progress=progress
        )
    if as_json:
        summaries = [score.summary() for score in scores]
        display.show_json(summaries[0] if len(summaries) == 1 else summaries)
    else:
        display.show_drives(scores, folder.absolute())
