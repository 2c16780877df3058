"""From a scenario, a task and a method to what a runtime is given: each node's data, speeds and method."""

import dataclasses
import logging

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.experiment.entries import Entry
from fleetlearn.experiment.groups import GroupSettings, membership
from fleetlearn.experiment.scenario import Scenario
from fleetlearn.learning.samples import Samples
from fleetlearn.methods.good import Good
from fleetlearn.methods.local import Local
from fleetlearn.node import Method
from fleetlearn.radio.backhaul import wiring
from fleetlearn.radio.model import Radio
from fleetlearn.roles import find_protocol_class, has_cloud, serves
from fleetlearn.sim.fleet import NodeSpec
from fleetlearn.sim.simulation import Setup
from fleetlearn.streams import stream
from fleetlearn.tasks.noise import with_wrong_labels
from fleetlearn.tasks.task import DealtTask
from fleetlearn.world.movement import Movement
from fleetlearn.world.roadside import at_junctions

_PLAIN = GroupSettings(share=1)

log = logging.getLogger(__name__)


def make_setup(scenario: Scenario, entry: Entry, seed: int, movement: Movement, task: DealtTask) -> Setup:
    """The nodes are the learners, any roadside units that serve, and the cloud if the method has one."""
    _check_outages(scenario, movement)
    method = entry.method
    movement = _with_its_units(scenario, method, movement)
    speeds = scenario.training.steps_per_second, scenario.radio.bandwidth_mbps
    nodes, mislabelled = [], []
    for node, name in enumerate(membership(scenario.groups, movement.learners, seed)):
        group, ids, random = scenario.groups.get(name, _PLAIN), task.holdings[node], stream(seed, "holding", node)
        ids = np.sort(random.permutation(ids)[: round(group.data_share * len(ids))])
        mislabelled.append(random.permutation(ids)[: round(group.label_noise * len(ids))])
        if task.arrival_s is None:
            ids = random.permutation(ids)
            arrival_s = _even_arrivals(movement, node, len(ids), scenario.task.initial_share)
        else:
            arrival_s = task.arrival_s[ids]
        first, arriving = _by_second(ids, arrival_s, movement.duration_s)
        rates = group.steps_per_second or speeds[0], 1e6 * (group.bandwidth_mbps or speeds[1])
        own_method = entry.of_groups.get(name, entry).method
        nodes.append(NodeSpec(own_method, first, *rates, arriving, scenario.task.storage, name))
    helpers = movement.vehicles + len(movement.roadside) - len(nodes) + has_cloud(method)
    nodes += [NodeSpec(method, nodes[0].data[:0], speeds[0], 1e6 * speeds[1])] * helpers
    _check_methods(method, nodes, movement.learners)
    _report_isolated_groups(entry, nodes)
    problem = with_wrong_labels(task.problem, np.concatenate(mislabelled), stream(seed, "label noise"))
    learning, radio = (scenario.training, scenario.evaluation), Radio.of(scenario.radio)
    return Setup(movement, problem, nodes, radio, *learning, seed, task.own_tests, scenario.hardware, scenario.camera)


def list_isolated_groups(method: Method, nodes: list[NodeSpec]) -> list[str]:
    """Return the groups that cannot chat with the nodes that run `method`, if there are any such nodes."""
    protocol_class = find_protocol_class(type(method))
    method_classes = {spec.group: type(spec.method) for spec in nodes}
    groups = [group for group, cls in method_classes.items() if find_protocol_class(cls) is not protocol_class]
    return sorted(groups) if len(groups) < len(method_classes) else []


def _report_isolated_groups(entry: Entry, nodes: list[NodeSpec]) -> None:
    for group in list_isolated_groups(entry.method, nodes):
        group_entry = entry.of_groups[group]
        if type(group_entry.method) is not Local:  # for which isolation is the purpose
            log.warning(
                "groups.%s.method: %s is unrelated to %s, so the group never chats with the rest of the fleet. "
                "If it uses the same messages, derive it from %s.",
                *(group, group_entry.name, entry.name, type(entry.method).__name__),
            )


def _check_methods(method: Method, nodes: list[NodeSpec], learners: int) -> None:
    if len({spec.method.pools_data for spec in nodes}) > 1:
        raise InputError("groups: centralised trains one model for all, so no group can have another method.")
    for group, own in {spec.group: spec.method for spec in nodes}.items():
        if type(own) is not type(method) and (has_cloud(own) or (serves(own) and own.needs_units)):
            raise InputError(
                f"groups.{group}.method needs servers, which only the run's own method gets. Swap the two."
            )
        named = {node for members in own.first_groups for node in members} if isinstance(own, Good) else set()
        if unknown := named - set(range(learners)):
            raise InputError(f"first_groups: there is no node {min(unknown)}. Name nodes from 0 to {learners - 1}.")


def _with_its_units(scenario: Scenario, method: Method, movement: Movement) -> Movement:
    if not movement.vehicles:
        if serves(method) and method.roadside_units:
            raise InputError(f'{type(method).__name__} needs vehicles that learn, and world.learners is "rsus".')
    elif not serves(method):
        return dataclasses.replace(movement, roadside=movement.roadside[:0], outages=())
    elif method.needs_units and not len(movement.roadside):
        if scenario.world.trace or not method.roadside_units:
            raise InputError(f"{type(method).__name__} needs roadside units. Set world.rsus.")
        return dataclasses.replace(movement, roadside=at_junctions(scenario.world.map, method.roadside_units))
    return movement


def _even_arrivals(movement: Movement, node: int, count: int, initial_share: float) -> Array:
    """After those that it starts with, its samples come evenly over the time that it is present."""
    spans = np.minimum(movement.spans(node), movement.duration_s).reshape(-1, 2)
    later = count - round(initial_share * count)
    if not later or not len(spans):
        return np.zeros(count)
    driven_s = np.append(0, np.diff(spans).cumsum())
    due_s = (np.arange(later) + 0.5) / later * driven_s[-1]
    span = driven_s.searchsorted(due_s, side="right") - 1
    return np.append(np.zeros(count - later), spans[span, 0] + due_s - driven_s[span])


def _by_second(ids: Array, arrival_s: Array, duration_s: float) -> tuple[Samples, list[tuple[float, Samples]]]:
    order = np.argsort(arrival_s, kind="stable")
    seconds, starts = np.unique(np.ceil(arrival_s[order]).clip(0), return_index=True)
    parts = dict(zip(seconds.tolist(), map(Samples.of, np.split(ids[order], starts)[1:]), strict=True))
    return parts.pop(0, Samples.of(ids[:0])), [each for each in parts.items() if each[0] <= duration_s]


def _check_outages(scenario: Scenario, movement: Movement) -> None:
    count = len(movement.roadside)
    wired = wiring(scenario.radio.backhaul, count)
    for outage in movement.outages:
        for unit in (*outage.units, *(end for link in outage.links for end in link)):
            if unit not in range(count):
                raise InputError(f"world.outages: there is no unit {unit}. world.rsus gives {count}, numbered from 0.")
        for link in outage.links:
            if not wired[*link]:
                raise InputError(f"world.outages: no wire joins the units {link}. Name one of radio.backhaul's.")
