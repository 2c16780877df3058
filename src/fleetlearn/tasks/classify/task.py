"""The `classify` task."""

import logging
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.progress import Progress
from fleetlearn.tasks import dealing
from fleetlearn.tasks.classify.dataset import Dataset
from fleetlearn.tasks.classify.folders import read_folders
from fleetlearn.tasks.classify.npz import read_npz
from fleetlearn.tasks.classify.problem import create_problem
from fleetlearn.tasks.classify.signs import drawn_signs
from fleetlearn.tasks.settings import DRAWN_SIGNS, TaskSettings
from fleetlearn.tasks.task import DealtTask
from fleetlearn.world.movement import Movement

log = logging.getLogger(__name__)


def classify_task(settings: TaskSettings, seed: int, progress: Progress) -> Callable[[Movement], DealtTask]:
    path = Path(str(settings.data))
    data = read_dataset(str(settings.data), settings.image_size, progress)
    if not data.is_test.any():
        raise InputError(f"{path} has too little to hold any out. Give each class two samples, of different tracks.")
    if settings.split == "given" and data.node is None:
        raise InputError(f'task.split: "given" needs an array or a column named node, and {path} has none.')
    problem, data = create_problem(settings, data, seed, {})

    def deal(movement: Movement) -> DealtTask:
        train = ~data.is_test
        given, tests = None, None
        if settings.split == "given" and data.node is not None:
            node = _renumber_owners(data.node, train, movement.learners)
            given, tests = node[train], dealing.own_tests(node[data.is_test], movement.learners)
        owner = dealing.owners(settings, data.y[train], data.track[train], given, movement, seed)
        holdings = dealing.by_owner(owner, movement.learners)
        if idle := sum(not len(holding) for holding in holdings):
            log.warning("%d of the %d nodes own no sample of %s, and count in the means.", idle, len(holdings), path)
        return DealtTask(problem, holdings, tests, data.class_names)

    return deal


def read_dataset(name: str, image_size: int, progress: Progress) -> Dataset:
    if name == DRAWN_SIGNS:
        return drawn_signs()
    if (path := Path(name)).is_dir():
        return read_folders(path, image_size, progress)
    suffix = path.suffix.lower()
    if suffix in (".npz", ".npy") or (suffix not in (".xlsx", ".ods") and zipfile.is_zipfile(path)):
        return read_npz(path)
    from fleetlearn.tasks.classify.tabular import read_labelled_table  # DuckDB is slow to import

    return read_labelled_table(path, progress)


def _renumber_owners(node: Array, is_train: Array, node_count: int) -> Array:
    """Number the owners in sorted order if their ids cannot be indices of nodes, as with ids from 1."""
    ids = np.unique(node[node >= 0])
    if node[is_train].max() < node_count or len(ids) > node_count:
        return node
    return np.where(node >= 0, ids.searchsorted(node), node)
