"""`allocate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleetlearn import defaults
from fleetlearn.cli import display, options

if TYPE_CHECKING:
    from fleetlearn.allocation.plan import Plan

_MOST_ROWS = 500


def allocate(
    fleet: Annotated[Path, typer.Argument(metavar="FLEET.csv", help="A table with a row for each vehicle.")],
    select: Annotated[int, typer.Option(metavar="K", help="How many vehicles are to train.")],
    coverage: Annotated[float, typer.Option(metavar="M", help="Metres of road that the server covers.")],
    time_weight: Annotated[float, typer.Option(metavar="W", help="The cost of a second.")] = defaults.WEIGHT,
    energy_weight: Annotated[float, typer.Option(metavar="W", help="The cost of a joule.")] = defaults.WEIGHT,
    max_transmit_energy: Annotated[
        float, typer.Option(metavar="J", help="Joules for one upload.")
    ] = defaults.MAX_UPLOAD_J,
    max_blur: Annotated[float, typer.Option(metavar="L", help="Pixels of motion blur allowed.")] = defaults.MAX_BLUR_PX,
    policy: Annotated[
        str, typer.Option(metavar="P", help="optimal, vbs, pbs, random, aos, ros, nos, or two as in random+nos.")
    ] = defaults.POLICY,
    solver: Annotated[
        str, typer.Option(metavar="S", help="exact, or paper for the paper's algorithms.")
    ] = defaults.SOLVER,
    seed: Annotated[int, typer.Option(metavar="N", help="Fixes what a baseline or the paper's solver draws.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Choose an edge server's vehicles, and each one's frequency and transmit power."""
    from fleetlearn.allocation import plan
    from fleetlearn.fleet_table import read_fleet

    found = plan.allocate(
        read_fleet(fleet),
        select,
        coverage,
        time_weight=time_weight,
        energy_weight=energy_weight,
        max_transmit_energy_j=max_transmit_energy,
        max_blur_px=max_blur,
        policy=policy,
        solver=solver.lower(),
        seed=seed,
    )
    if as_json:
        display.show_json(found.summary())
    else:
        _show_plan(found)


def _show_plan(plan: Plan) -> None:
    print(f"Cost {plan.cost:.6g} for the costliest vehicle, at a local accuracy (theta) of {plan.theta:.6g}.")
    display.show_table(
        [
            {"vehicle": each.id, "CPU (GHz)": f"{each.cpu_hz / 1e9:.3f}", "power (W)": f"{each.power_w:.3f}"}
            | {"time (s)": f"{each.time_s:.3f}", "energy (J)": f"{each.energy_j:.3f}", "cost": f"{each.cost:.4f}"}
            for each in plan.vehicles[:_MOST_ROWS]
        ]
    )
    for each in plan.excluded[:_MOST_ROWS]:
        print(display.printable(f"Left out {each.id}, {each.reason}: {each.detail}."))
    print("Time and energy are for one round. Cost is their weighted sum over 1 / (1 - theta) rounds.")
    if max(len(plan.vehicles), len(plan.excluded)) > _MOST_ROWS:
        print(f"Each list is cut to {_MOST_ROWS} vehicles. --json gives all.")
