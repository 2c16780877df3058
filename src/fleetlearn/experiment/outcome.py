"""What a finished simulation found, as a run folder keeps it."""

import math

from fleetlearn.experiment.groups import OTHERS
from fleetlearn.experiment.plan import Planned
from fleetlearn.experiment.results import Result, tenths
from fleetlearn.experiment.setup import list_isolated_groups
from fleetlearn.sim.simulation import Simulation


def result_of(simulation: Simulation, run: Planned, wall_s: float) -> Result:
    curve = [{"accuracy": None} | _finite(point) for point in simulation.curve]
    ledger, tariff = simulation.ledger, simulation.tariff
    return Result(
        method=run.entry.name,
        runtime=simulation.runtime,
        sweep=run.sweep,
        resumed_s=simulation.resumed_s,
        seed=simulation.setup.seed,
        nodes=simulation.setup.movement.learners,
        simulated_s=simulation.setup.movement.duration_s,
        wall_s=wall_s,
        samples_trained=simulation.trainer.samples_trained,
        backend=simulation.trainer.describe_backend(),
        loss=curve[-1]["loss"],
        accuracy=curve[-1]["accuracy"],
        metrics={name: curve[-1][name] for name in simulation.setup.problem.metrics if name != "accuracy"},
        tenths={name: tenths([row[name] for row in simulation.node_scores]) for name in simulation.node_scores[0]},
        bytes_sent=ledger.bytes_sent,
        bytes_by_link=dict(+ledger.bytes_by_link),
        models_sent=ledger.models_sent,
        models_received=ledger.models_received,
        samples_shared=ledger.samples_shared,
        energy_j=ledger.energy_j,
        chats=simulation.measurements.chats,
        updates_refused=simulation.measurements.updates_refused,
        messages_dropped=simulation.measurements.messages_dropped,
        model_outcomes=dict(ledger.model_outcomes),
        ideal=any(spec.method.ideal or spec.method.pools_data for spec in simulation.setup.nodes),
        model_bytes=4 * tariff.model_entries,
        charged_model_bytes=round(tariff.model_bytes),
        charged_sample_bytes=round(tariff.sample_bytes),
        by_group=_by_group(simulation),
        isolated_groups=list_isolated_groups(run.entry.method, simulation.setup.nodes),
        groups=simulation.measurements.groups(),
        curve=curve,
        out=run.folder,
    )


def _by_group(simulation: Simulation) -> dict[str, dict[str, int | float | None]]:
    members: dict[str, list[dict[str, float]]] = {}
    for spec, scores in zip(simulation.setup.nodes, simulation.node_scores, strict=False):
        members.setdefault(spec.group, []).append(scores)
    return {
        group: {"nodes": len(rows)} | _finite({name: sum(row[name] for row in rows) / len(rows) for name in rows[0]})
        for group, rows in sorted(members.items())
        if set(members) != {OTHERS}
    }


def _finite(values: dict[str, float]) -> dict[str, int | float | None]:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def node_rows(simulation: Simulation) -> list[dict[str, object]]:
    setup, learners = simulation.setup, simulation.trainer.learners
    names = setup.movement.names or setup.movement.unit_names
    return [
        {
            "node": node,
            "name": names[node],
            "group": setup.nodes[node].group,
            "own_samples": len(setup.nodes[node].data) + sum(len(part) for _, part in setup.nodes[node].arriving),
            "final_samples": len(learners[node].holding.samples),
            "steps": learners[node].steps_taken,
            **scores,
        }
        for node, scores in enumerate(simulation.node_scores)
    ]
