"""A scenario's task."""

from collections.abc import Callable

from fleetlearn.progress import Progress
from fleetlearn.tasks.classify.task import classify_task
from fleetlearn.tasks.driving.task import driving_task
from fleetlearn.tasks.manoeuvre import manoeuvre_task
from fleetlearn.tasks.own.task import own_task
from fleetlearn.tasks.settings import BUILT_IN_TASKS, TaskSettings
from fleetlearn.tasks.task import DealtTask, load_weights
from fleetlearn.world.movement import Movement
from fleetlearn.world.settings import WorldSettings


def prepare_task(
    settings: TaskSettings, world: WorldSettings, seed: int, progress: Progress
) -> Callable[[Movement], DealtTask]:
    """Read and check the user's data and model now, and return what deals them to a fleet later.

    In between comes the recording of traffic, which a fault in either should not have to wait for.
    """
    if settings.name == "classify":
        deal = classify_task(settings, seed, progress)
    elif settings.name in BUILT_IN_TASKS:
        deal = (manoeuvre_task if settings.name == "manoeuvre" else driving_task)(settings, world, seed, progress)
    else:
        deal = own_task(settings, seed)

    def deal_with_weights(movement: Movement) -> DealtTask:
        task = deal(movement)
        if settings.weights:
            load_weights(task.problem.model, settings.weights)
        return task

    return deal_with_weights
