"""What methods and the runtime report about a run, apart from its transfers."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TextIO

from fleetlearn.protocol.messages import plain


class Measurements:
    def __init__(self, log: TextIO) -> None:
        self.updates_refused = 0
        self.messages_dropped = 0
        self.chats = 0
        self._log = log
        self._totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._latest_groups: dict[int, list[int]] = {}

    def record(self, name: str, value: float) -> None:
        if math.isfinite(value):
            total = self._totals[name]
            total[0] += value
            total[1] += 1

    def log(self, time_s: float, node: int, values: Mapping[str, Any]) -> None:
        print(json.dumps({**values, "time_s": time_s, "node": node}, default=plain), file=self._log)
        if "group" in values:
            self._latest_groups.pop(node, None)
            self._latest_groups[node] = list(map(int, values["group"]))

    def groups(self) -> list[list[int]] | None:
        """The nodes by the group that each last logged. One whose word is older joins the first of its group."""
        label: dict[int, tuple[int, ...]] = {}
        for node, members in reversed(self._latest_groups.items()):
            label[node] = next((label[member] for member in members if member in label), tuple(members))
        groups: dict[tuple[int, ...], list[int]] = {}
        for node in sorted(label):
            groups.setdefault(label[node], []).append(node)
        return list(groups.values()) or None

    def take_means(self) -> dict[str, float]:
        """Each name's mean since the last call."""
        means = {name: total / count for name, (total, count) in self._totals.items()}
        self._totals.clear()
        return means
