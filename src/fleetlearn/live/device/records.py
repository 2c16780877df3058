"""A node's folder: what it is, its curve, its ledger and its method's log."""

import csv
import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fleetlearn.errors import InputError
from fleetlearn.files import write_whole
from fleetlearn.live.device.journal import Journal

FORMAT = 1
ABOUT, CURVE, LEDGER, LOG = "node.json", "curve.jsonl", "ledger.csv", "log.jsonl"
FIRST_CHECK_TIME, _OUTCOME_PREFIX = "first_check_s", "model_outcome_"
_DRAFTS = "." + 8 * "[0-9a-f]" + "-*"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The lock goes with the process, however that ends."""
    import fcntl  # which Windows lacks, where a report may still read these folders

    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(
            f"folder: cannot use {folder} ({error.strerror}). Give one that this user may write."
        ) from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"folder: another node is running in {folder}. Stop it, or set another folder.") from None
        for draft in folder.glob(_DRAFTS):
            draft.unlink()
        yield
    finally:
        os.close(handle)


def encode_outcomes(*counts: Mapping[str, float]) -> dict[str, float]:
    """Sum `counts` of model transfers by outcome into fields of a node's totals, which survive rotation."""
    return {
        _OUTCOME_PREFIX + outcome: sum(count.get(outcome, 0) for count in counts)
        for outcome in sorted({"delivered"}.union(*counts))
    }


def read_outcomes(directory: Path, totals: Mapping[str, Any]) -> Counter[str]:
    """Invert `encode_outcomes`. Totals from release 0.1.0 lack those fields, so the ledger's rows are counted."""
    if fields := [name for name in totals if name.startswith(_OUTCOME_PREFIX)]:
        return +Counter({name.removeprefix(_OUTCOME_PREFIX): totals[name] for name in fields})
    outcomes = Counter[str]()
    for path in directory.glob("ledger*.csv"):
        with path.open(encoding="utf-8", errors="replace") as file:
            rows = csv.DictReader(line for line in file if "\0" not in line)  # a power cut may zero-fill the tail
            outcomes.update(
                row["outcome"] for row in rows if row.get("energy_j") is not None and row["content"] == "model"
            )
    return outcomes | Counter(delivered=totals.get("models_delivered", 0))


class Records:
    def __init__(self, folder: Path, about: Mapping[str, object]) -> None:
        self.ledger, self.log, self._curve = self._journals = (
            Journal(folder / LEDGER, True),
            Journal(folder / LOG),
            Journal(folder / CURVE),
        )
        write_whole(folder / ABOUT, json.dumps({"format": FORMAT, **about}, indent=1).encode(), mode=0o644)

    def add_point(self, point: Mapping[str, float]) -> None:
        print(json.dumps({name: value for name, value in point.items() if math.isfinite(value)}), file=self._curve)

    def set_aside(self) -> None:
        for journal in self._journals:
            journal.set_aside()

    def save(self) -> None:
        for journal in self._journals:
            journal.save()
