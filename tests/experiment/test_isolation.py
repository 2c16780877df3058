"""One run does not affect the next, and a failed run does not stop a command."""

import gc
import json
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import fleetlearn
from fleetlearn import Method
from fleetlearn.learning.global_generators import preserve_generators
from fleetlearn.methods import Gossip, LbChat, Sco
from fleetlearn.roles import find_protocol_class
from fleetlearn.sim.simulation import Simulation

STATEFUL_METHOD = """
import collections, dataclasses, functools, itertools, random
from typing import ClassVar
import numpy as np, torch, fleetlearn
import counters

@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0

COUNT, TABLE, IDS, SLOTTED = 0, collections.defaultdict(list), itertools.count(), Slotted()
ARRAY, LAYER = np.zeros(3), torch.nn.Linear(1, 1)
GENERATORS = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
TORCH_GENERATOR = torch.Generator()
OPTIMIZER = torch.optim.Adam(LAYER.parameters())

@functools.cache
def get_history(node_id):
    return []

def count_calls(calls=[]):
    calls.append(1)
    return len(calls)

class Stateful(fleetlearn.Method):
    seen: list = []
    _count: int = 0
    class_count: ClassVar[int] = 0

    async def run(self, node):
        global COUNT
        import lazy_counters
        COUNT += 1; self._count += 1; type(self).class_count += 1; SLOTTED.count += 1; ARRAY[1:] += 1
        counters.COUNT += 1; lazy_counters.COUNT += 1
        for history in (self.seen, TABLE[0], get_history(0)):
            history.append(1)
        LAYER.bias.grad = LAYER.bias.detach().clone()
        OPTIMIZER.step()
        node.log(
            counts=[COUNT, self._count, self.class_count, SLOTTED.count, int(ARRAY[1]), counters.COUNT,
                    lazy_counters.COUNT, len(self.seen), len(TABLE[0]), len(get_history(0)), count_calls(),
                    next(IDS) + 1],
            local=[LAYER.bias.item(), torch.rand(1, generator=TORCH_GENERATOR).item(),
                   *(generator.random() for generator in GENERATORS)],
            draws=[random.random(), np.random.rand(), torch.rand(1).item()],
        )
"""


@pytest.fixture
def short(small):
    return small | {"duration": 3}


def read_log(result):
    return list(map(json.loads, (result.out / "log.jsonl").read_text().splitlines()))


def test_method_state_does_not_leak_between_seeds_or_calls(short):
    Path("stateful.py").write_text(STATEFUL_METHOD)
    for name in ("counters.py", "lazy_counters.py"):
        Path(name).write_text("COUNT = 0")
    serial, forked = (
        fleetlearn.compare(methods=["stateful.py:Stateful"], set=short, seeds=2, jobs=jobs) for jobs in (1, 2)
    )
    first, second = logs = list(map(read_log, serial))
    assert logs == list(map(read_log, forked))
    assert [row["counts"] for row in second] == [[count] * 12 for count in (1, 2, 3, 4)]
    assert first[3]["local"] == second[3]["local"] != second[0]["local"]
    assert not set(first[0]["draws"]) & set(second[0]["draws"])
    assert "seen = []" in (serial[1].out / "scenario.toml").read_text()


def test_callers_variables_are_isolated_between_runs_and_updated_afterwards(short):
    lengths, seeds_by_node, last_seed = [], defaultdict(list), None

    class Collector(Method):
        _count: int = 0

        async def run(self, node):
            nonlocal last_seed
            self._count += 1
            lengths.append(len(lengths))
            seeds_by_node[node.number].append(last_seed := node.fleet_seed)

    def draw_from_generators():
        return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002

    with preserve_generators():
        expected_draws = draw_from_generators()
    fleetlearn.compare(methods=[method := Collector()], set=short, seeds=2, jobs=1)
    assert lengths == [0, 1, 2, 3] * 2
    assert len(set(seeds_by_node[0])) == 2 and seeds_by_node[0][1] == last_seed
    assert method._count == 0
    assert draw_from_generators() == expected_draws


def test_finished_simulations_are_freed(short):
    def count_simulations():
        return sum(type(value) is Simulation for value in gc.get_objects())

    gc.collect()
    initial_count = count_simulations()
    fleetlearn.compare(methods="gossip", set=short, seeds=2, jobs=1)
    assert count_simulations() == initial_count


class Failing(Method):
    async def run(self, node):
        raise ValueError("a bug")


def test_compare_returns_a_single_failed_run_and_run_raises(short):
    (result,) = fleetlearn.compare(methods=[Failing], set=short, jobs=1)
    assert result.error == "ValueError: a bug"
    with pytest.raises(ValueError, match="a bug"):
        fleetlearn.run(method=Failing, set=short, jobs=1)


def test_subclass_group_chats_with_the_fleet_and_unrelated_group_is_reported(short, caplog):
    Path("variant.py").write_text(
        "from fleetlearn.methods import Gossip\n"
        "class Variant(Gossip):\n"
        "    async def chat(self, node, link):\n"
        "        node.log(peer=link.peer.node)\n"
        "        await super().chat(node, link)\n"
    )
    groups = {"variant": {"nodes": [0], "method": "variant.py:Variant"}, "apart": {"nodes": [3], "method": "sco"}}
    result = fleetlearn.run(method="gossip", set=short | {"groups": groups, "duration": 15}, jobs=1)
    assert {row["peer"] for row in read_log(result)} == {1, 2}
    assert result.isolated_groups == ["apart"]
    assert "groups.apart.method: sco is unrelated to gossip" in caplog.text
    assert "Group apart runs a method that is unrelated" in (result.out / "report.html").read_text()


def test_protocol_class_is_the_nearest_built_in_or_the_topmost_custom_chat():
    class Custom(Method):
        async def chat(self, node, link): ...

    class Derived(Custom):
        async def chat(self, node, link): ...

    assert list(map(find_protocol_class, (Derived, Gossip, LbChat, Sco))) == [Custom, Gossip, LbChat, Sco]
