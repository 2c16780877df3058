"""Which node holds which samples, as `task.split` says."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.streams import stream
from fleetlearn.tasks import splits
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.world.movement import Movement


def owners(settings: TaskSettings, y: Array, track: Array, given: Array | None, movement: Movement, seed: int) -> Array:
    """Each training sample's node."""
    nodes, key = movement.learners, "world.vehicles" if movement.vehicles else "world.rsus"
    source, random = settings.data or "The task", stream(seed, "split")
    if settings.split == "given":
        if given is None:
            raise InputError(
                f'task.split is "given", but {source} names no owners. In a .npz, add an array named node.'
            )
        if given.min() < 0:
            raise InputError(f"{source}: node is negative for a training sample. Give each an owner from 0 up.")
        if given.max() >= nodes:
            raise InputError(
                f"{source}: node goes up to {given.max()}, but the fleet's {nodes} nodes are "
                f"numbered from 0. Renumber them, or use a fleet of {given.max() + 1} ({key})."
            )
        return given
    if len(y) < nodes:
        raise InputError(f"{source} has {len(y)} training samples for {nodes} nodes. Lower {key}.")
    if settings.split == "dirichlet":
        return splits.dirichlet(y, track, nodes, settings.dirichlet_alpha, random)
    if settings.split == "region":
        starts = np.array([movement.start_of(node) for node in range(nodes)])
        return splits.region(y, track, starts, settings.region_m, random)
    return splits.iid(track, nodes, random)


def own_tests(owner: Array, nodes: int) -> list[Array] | None:
    """A node that owns no test sample is scored on those of nobody, or else on all."""
    if (owner < 0).all():
        return None
    common = np.flatnonzero(owner < 0) if (owner < 0).any() else np.arange(len(owner))
    return [own if len(own) else common for own in by_owner(owner, nodes)]


def by_owner(owner: Array, nodes: int) -> list[Array]:
    order = np.argsort(owner, kind="stable")
    return np.split(order, owner[order].searchsorted(np.arange(nodes + 1)))[1:-1]
