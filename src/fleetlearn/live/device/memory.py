"""What a device keeps across a restart. Its own samples are read anew, and those that remain keep their numbers."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.files import write_whole
from fleetlearn.learning.migration import Migration, list_released_schemas
from fleetlearn.learning.samples import Holding, Samples
from fleetlearn.learning.schema import Schema
from fleetlearn.learning.trainer import FleetTrainer
from fleetlearn.live.device.store import SampleStore
from fleetlearn.protocol.encoding import Forms, flatten, named_tuples, rebuild

STATE, RECEIVED = "state.safetensors", "received.safetensors"
_FORMAT = 1


class Memory:
    """Use it on the model's thread."""

    def __init__(
        self,
        folder: Path,
        trainer: FleetTrainer,
        store: SampleStore,
        compute_digest: Callable[[Schema], str],
        method: str,
    ) -> None:
        self._folder, self._trainer, self._store = folder, trainer, store
        self._learner, self._model, self._method = trainer.learners[0], compute_digest(trainer.schema), method
        self._compute_digest = compute_digest
        self._saved_received = b""
        self._forms: Forms = {Samples: (lambda some: (store.digests[some.ids], some.weights), self._found)}
        store.in_use = self._in_use

    def save(self, totals: dict[str, float]) -> None:
        ids = np.unique(self._in_use())
        received = ids[~self._store.is_own[ids]]
        if (digests := self._store.digests[received].tobytes()) != self._saved_received:  # flash wears out
            write_whole(self._folder / RECEIVED, save(dict(zip("xy", self._store.contents(received), strict=True))))
            self._saved_received = digests
        learner, holding = self._learner, self._learner.holding
        oldest_first = holding.samples[holding.samples.ids.searchsorted(holding.arrivals)]
        tensors = {"ids": torch.from_numpy(ids), "digests": torch.from_numpy(self._store.digests[ids])}
        kept = {
            "tensors": self._tensors(),
            "local_state": self._trainer.get_local_states([0])[0],
            "held": oldest_first,
            "former": holding.former.samples,
            "state": learner.state,
            "steps": learner.steps_taken,
            "totals": totals,
        }
        notes = {"format": _FORMAT, "model": self._model, "method": self._method}
        text = json.dumps(notes | {"kept": flatten(kept, tensors, forms=self._forms)})
        write_whole(self._folder / STATE, save(tensors, {"fleetlearn": text}))

    def restore(self) -> dict[str, float] | None:
        """Call it once the node's own samples are in. The answer is the saved totals, if anything was saved."""
        path, learner = self._folder / STATE, self._learner
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                notes = json.loads(file.metadata()["fleetlearn"])
            schemas = {self._compute_digest(each): each for each in list_released_schemas(self._trainer.problem)}
            if notes["format"] != _FORMAT or notes["model"] not in (self._model, *schemas):
                raise InputError(f"{path} is of another model or version. Restore [task], or set another folder.")
            if (self._folder / RECEIVED).exists():
                x, y = map(load_file(self._folder / RECEIVED).__getitem__, "xy")
                room = self._store.slots - len(learner.holding.samples)
                self._store.take_in(x[-room:], y[-room:])
            tensors, own = load_file(path), learner.holding.arrivals
            moves = self._store.renumber(tensors["digests"].numpy(), tensors["ids"].numpy())
            learner.holding = Holding(Samples.of(moves[own]), self._store.room)
            kept = rebuild(notes["kept"], tensors, named_tuples(type(learner.objective)), self._forms)
            if "local_state" not in kept:
                _migrate_state(Migration(schemas[notes["model"]], self._trainer), kept)
            self._trainer.set_local_states([kept["local_state"]])
            for name, tensor in self._tensors().items():
                tensor.copy_(kept["tensors"].get(name, torch.zeros(())))  # the optimiser may be another now
        except (SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} or {RECEIVED} is damaged ({error}). Delete both to start afresh.") from error
        learner.steps_taken, held = kept["steps"], kept["held"]
        learner.holding.add(held)
        if notes["method"] == self._method:
            learner.holding.remove(np.setdiff1d(kept["former"].ids, held.ids))
            learner.state.update(kept["state"])
        return dict(kept["totals"])

    def _tensors(self) -> dict[str, Tensor]:
        state = self._trainer.state
        return {"weights": state.weights, **{f"optimiser.{name}": tensor for name, tensor in state.optimizer.items()}}

    def _found(self, digests: Array, weights: Array) -> Samples:
        ids = self._store.find(digests)
        found = Samples(ids, weights)[ids >= 0]
        self._learner.holding.former.add(found)
        return found

    def _in_use(self) -> Array:
        return np.concatenate([self._learner.holding.samples.ids, *_ids_in(self._learner.state)])


def _migrate_state(migration: Migration, kept: dict[str, Any]) -> None:
    """Update what release 0.1.0 saved to the current layout."""
    optimizer, counters = (
        {name.removeprefix(prefix): tensor for name, tensor in kept["tensors"].items() if name.startswith(prefix)}
        for prefix in ("optimiser.", "counters.")
    )
    weights = kept["tensors"]["weights"]
    kept["local_state"] = migration.create_local_state(weights[0], counters)
    kept["state"] = migration.convert_method_state(kept["state"])
    kept["tensors"] = migration.convert_rows({"weights": weights})
    kept["tensors"] |= {f"optimiser.{name}": tensor for name, tensor in migration.convert_rows(optimizer).items()}


def _ids_in(value: Any) -> list[Array]:
    if isinstance(value, Samples):
        return [value.ids]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [ids for part in parts for ids in _ids_in(part)]
