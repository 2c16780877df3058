"""Building a user's task, and checking it before any time is spent on it."""

from collections.abc import Callable

import numpy as np
from torch import nn

from fleetlearn import plugins
from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.learning.problem import Problem
from fleetlearn.tasks import dealing
from fleetlearn.tasks.own.description import Fleet, Task
from fleetlearn.tasks.own.problem import create_problem
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.tasks.task import DealtTask, check_trainable, initial_model
from fleetlearn.world.movement import Movement


def own_task(settings: TaskSettings, seed: int) -> Callable[[Movement], DealtTask]:
    given = plugins.load(settings.name, "task.name")

    def deal(movement: Movement) -> DealtTask:
        fleet = Fleet(movement, seed, settings.data, settings.options)
        with plugins.blamed("task.name: making the task failed", settings.name):
            task, problem = initial_model(lambda: _made(given, fleet, settings), seed)
        count, nodes = len(problem.train.groups), movement.learners
        if task.owners is None:
            owners = dealing.owners(settings, problem.train.groups, np.arange(count), None, movement, seed)
        else:
            owners = _nodes("owners", task.owners, count, range(nodes))
        tests = task.test_owners
        if tests is not None:
            tests = dealing.own_tests(_nodes("test_owners", tests, len(problem.test.groups), range(-1, nodes)), nodes)
        arrival_s = None if task.arrival_s is None else _column("arrival_s", task.arrival_s, count)
        return DealtTask(problem, dealing.by_owner(owners, nodes), tests, arrival_s=arrival_s)

    return deal


def _made(given: object, fleet: Fleet, settings: TaskSettings) -> tuple[Task, Problem]:
    task = given(fleet) if callable(given) else given
    if not isinstance(task, Task) or not isinstance(task.model, nn.Module):
        raise InputError(
            "task.name: give a fleetlearn.Task with an nn.Module, or a function of the fleet that returns one."
        )
    problem = create_problem(task, settings.private)
    check_trainable(problem.model, settings.name)
    return task, problem


def _column(name: str, values: object, count: int) -> Array:
    column = np.asarray(values)
    if column.shape != (count,) or column.dtype.kind not in "iuf" or np.isnan(column).any():
        raise InputError(f"task.name: {name} must hold a number for each of the {count} samples.")
    return column


def _nodes(name: str, values: object, count: int, allowed: range) -> Array:
    column = _column(name, values, count)
    if not np.isin(column, allowed).all():
        raise InputError(f"task.name: {name} must be nodes from {allowed[0]} to {allowed[-1]}. See fleet.nodes.")
    return column.astype(np.int64)
