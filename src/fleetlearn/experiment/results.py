"""What a run found."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel


class Result(BaseModel):
    """A value that is not a finite number, as after divergence, is None."""

    method: str
    seed: int
    runtime: str = "simulated"
    """Or "rehearsed", or "devices" for what real nodes recorded."""
    sweep: dict[str, bool | int | float | str] = {}
    """The swept keys' values in this run."""
    error: str | None = None
    """Why it failed, if it did. It then has no other results."""
    nodes: int = 0
    simulated_s: float = 0
    wall_s: float = 0
    resumed_s: list[float] = []
    """The times at which it went on from a checkpoint."""
    samples_trained: int = 0
    backend: str | None = None
    """The training backend, and in parentheses why any faster one was rejected."""
    loss: float | None = None
    accuracy: float | None = None
    metrics: dict[str, float | None] = {}
    """The task's other scores."""
    tenths: dict[str, list[float] | None] = {}
    """For each score, its mean over the lowest tenth of the nodes and over the highest."""
    bytes_sent: int = 0
    bytes_by_link: dict[str, int] = {}
    models_sent: int = 0
    models_received: int | float = 0
    """A model that arrived in part counts as the fraction delivered, here and in `model_outcomes`."""
    samples_shared: int = 0
    energy_j: float | None = None
    """The fleet's, where the method sets frequencies and powers."""
    chats: int = 0
    updates_refused: int = 0
    messages_dropped: int = 0
    """Messages that arrived, but were evicted from a full inbox before the method read them."""
    model_outcomes: dict[str, int | float] = {}
    """How the transfers of models ended."""
    ideal: bool = False
    """Whether the method is a ceiling, with a link or data that no real fleet has."""
    model_bytes: int = 0
    charged_model_bytes: int = 0
    charged_sample_bytes: int = 0
    by_group: dict[str, dict[str, int | float | None]] = {}
    """For each of the scenario's groups, its `nodes` and their mean scores."""
    isolated_groups: list[str] = []
    """The scenario's groups whose method is unrelated to the run's, and which therefore never chat with the rest."""
    groups: list[list[int]] | None = None
    curve: list[dict[str, int | float | None]] = []
    out: Path

    def weights(self, node: int) -> dict[str, Any]:
        """A node's final model, as `load_state_dict` takes it."""
        from fleetlearn.weight_files import read_weights  # PyTorch is slow to import

        return read_weights(weights_file(self.out, node))


def weights_file(folder: Path, node: int) -> Path:
    return folder / "weights" / f"node-{node}.safetensors"


def tenths(scores: list[float]) -> list[float] | None:
    ordered, count = sorted(scores), math.ceil(len(scores) / 10)
    return [fmean(ordered[:count]), fmean(ordered[-count:])] if scores and all(map(math.isfinite, scores)) else None


def thinned[Moment](moments: Sequence[Moment], most: int) -> list[Moment]:
    """About so many, evenly spread, with the first and the last."""
    return [*moments[: -1 : math.ceil(len(moments) / most)], moments[-1]]
