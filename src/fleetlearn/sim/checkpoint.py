"""What outlasts a reboot of the whole fleet: each node's model, optimiser, data and memory, and the totals so far."""

import json
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fleetlearn.errors import InputError
from fleetlearn.files import replacing
from fleetlearn.learning.migration import Migration, find_released_schema
from fleetlearn.learning.pytree import map_tensors
from fleetlearn.learning.samples import Holding
from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.protocol.encoding import flatten, named_tuples, rebuild
from fleetlearn.sim.simulation import Simulation

_OF_LEARNERS = ("learning_rate", "steps_taken", "loss_total", "state")
_OF_THE_LEDGER = ("bytes_sent", "models_sent", "models_received", "samples_shared", "energy_j")
_COUNTERS = ("bytes_by_link", "model_outcomes")
_OF_MEASUREMENTS = ("updates_refused", "messages_dropped", "chats", "_latest_groups")
_SUPERSEDES_LEGACY = "supersedes_legacy_problem"


def save(simulation: Simulation, path: Path, notes: dict[str, Any]) -> None:
    """Raise `TypeError` if a method remembers something that cannot be stored."""
    trainer = simulation.trainer
    state = {
        "time_s": simulation.time_s,
        "resumed_s": simulation.resumed_s,
        "curve": simulation.curve,
        "ledger": _values(simulation.ledger, _OF_THE_LEDGER + _COUNTERS),
        "measurements": _values(simulation.measurements, _OF_MEASUREMENTS),
        "learners": [_values(learner, _OF_LEARNERS) for learner in trainer.learners],
        "streams": [[each.batches.bit_generator.state, each.dropout.bit_generator.state] for each in trainer.learners],
        "holdings": [(each.samples, each.arrivals, each.former.samples) for each in _holdings(simulation)],
        "local_states": trainer.get_local_states(range(len(trainer.learners))),
    }
    tensors: dict[str, Tensor] = {}
    text = bytearray(json.dumps(flatten(state, tensors)).encode())
    tensors |= {"state": torch.frombuffer(text, dtype=torch.uint8), **_rows(simulation)}
    metadata = {"notes": json.dumps(notes)} | ({_SUPERSEDES_LEGACY: "true"} if trainer.problem.legacy else {})
    with replacing(path) as draft:
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        with draft.open("rb+") as file:
            os.fsync(file.fileno())


def notes(path: Path) -> Any:
    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["notes"])
    except SafetensorError as error:
        raise InputError(f"{path} is damaged. Leave out --resume to start again.") from error


def is_of_legacy_problem(path: Path) -> bool:
    """Return True if the checkpoint belongs to `Problem.legacy`, where the task has one."""
    with safe_open(path, "pt") as file:
        return _SUPERSEDES_LEGACY not in file.metadata()


def restore(simulation: Simulation, path: Path) -> None:
    tensors, trainer = load_file(path), simulation.trainer
    rows = {name: tensors.pop(name) for name in _rows(simulation)}
    kinds = named_tuples(*{type(spec.method) for spec in simulation.setup.nodes})
    flat = json.loads(tensors["state"].numpy().tobytes())
    state = rebuild(flat, {name: tensor.clone() for name, tensor in tensors.items()}, kinds)
    if "local_states" not in state:
        rows = _migrate_state(trainer, rows, state)
    for name, target in _rows(simulation).items():
        target.copy_(rows[name])
    vars(simulation.ledger).update(state["ledger"] | {name: Counter(state["ledger"][name]) for name in _COUNTERS})
    vars(simulation.measurements).update(state["measurements"])
    for learner, values, streams in zip(trainer.learners, state["learners"], state["streams"], strict=True):
        vars(learner).update(values | {"state": map_tensors(partial(_move_vector, trainer), values["state"])})
        learner.batches.bit_generator.state, learner.dropout.bit_generator.state = streams
    for holding, parts in zip(_holdings(simulation), state["holdings"], strict=True):
        holding.restore(*parts)
    trainer.set_local_states(state["local_states"])
    simulation.curve, simulation.resumed_s = state["curve"], state["resumed_s"]
    simulation.skip_to(state["time_s"])


def _migrate_state(trainer: FleetTrainer, rows: dict[str, Tensor], state: dict[str, Any]) -> dict[str, Tensor]:
    """Update the `state` of a checkpoint from release 0.1.0, and return its `rows` in the current layout."""
    migration = Migration(find_released_schema(trainer.problem, rows["weights"]), trainer)
    state["local_states"] = list(map(migration.create_local_state, rows["weights"], state["counters"], strict=True))
    for learner in state["learners"]:
        learner["state"] = migration.convert_method_state(learner["state"])
    return migration.convert_rows(rows)


def _move_vector(trainer: FleetTrainer, tensor: Tensor) -> Tensor:
    """Copies of a model that a method remembers belong on the device, where `Node.weights` gave them."""
    sizes = trainer.schema.shared_size, trainer.schema.shared_size - trainer.schema.shared_statistics
    return (
        tensor.to(trainer.device)
        if tensor.is_floating_point() and tensor.ndim and tensor.shape[-1] in sizes
        else tensor
    )


def _values(owner: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


def _rows(simulation: Simulation) -> dict[str, Tensor]:
    return {"weights": simulation.trainer.weights, **simulation.trainer.state.optimizer}


def _holdings(simulation: Simulation) -> list[Holding]:
    return list(dict.fromkeys(learner.holding for learner in simulation.trainer.learners))
