"""All that a method can see and do.

A method is a coroutine that each node runs. It reaches the world only through its `Node`, which offers
nothing that a real vehicle could not know. Calls that touch a model are awaited.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.hardware import Hardware as Hardware
from fleetlearn.learning.batch import Batch, Objective
from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.fdbd import Features
from fleetlearn.learning.samples import Samples
from fleetlearn.radio.beacon import Beacon
from fleetlearn.radio.model import Radio
from fleetlearn.settings import Settings


class LinkError(Exception):
    """A message did not get through. Uncaught in `Method.chat`, it just ends the chat."""


@dataclass(frozen=True)
class Envelope:
    sender: int
    message: Any


class Link(Protocol):
    """One node's end of a chat."""

    peer: Beacon
    """The peer's latest beacon, which came with the call or its answer."""
    is_caller: bool

    async def send(self, message: Any, *, partial: bool = False) -> None:
        """Raise `LinkError` unless all of it arrives.

        With `partial`, the message is a vector, and the peer gets what arrived of it as a `Sparse`.
        """

    async def receive(self) -> Any:
        """The peer's next message. Raise `LinkError` if it was lost, or the peer has gone or fallen silent."""

    async def swap(self, message: Any) -> Any:
        """Send, and receive even if sending failed."""


class Node(Protocol):
    number: int
    random: np.random.Generator
    """This node's own stream."""
    fleet_seed: int
    """The same on every node, for draws that they must agree on."""
    step_s: float
    """The time that one of its training steps takes."""
    radio: Radio
    """The link model, for predictions."""
    model_bytes: float
    """What a whole model is charged on air."""
    trainable_entries: int
    """How many of `weights()` are trained. Those after them are statistics, such as BatchNorm's."""
    hardware: Hardware
    cloud: int | None
    """The cloud's number, under a method that has one."""

    @property
    def time_s(self) -> float: ...

    @property
    def speed_mps(self) -> float:
        """Its mean over the last few seconds, in which it took the images that it now trains on."""

    # Its model

    async def weights(self) -> Tensor:
        """A copy of the shared part of the model, as one vector. In a simulation it is on `training.device`."""

    async def compress(self, keep_fraction: float) -> Tensor | Sparse:
        """`weights()`, cut to its largest entries. Statistics such as BatchNorm's are always kept."""

    def compressed_bytes(self, keep_fractions: Array) -> Array:
        """What the results of `compress` would be charged on air."""

    async def merge(self, theirs: Tensor | Sparse, share: float) -> bool:
        """Move `share` of the way toward `theirs`; 1 replaces. Entries that a `Sparse` lacks stay as they are.

        An update that is not finite or has the wrong shape is refused, and the answer is False.
        """

    async def evaluate(self, samples: Samples, weights: Tensor | Sparse | None = None) -> Batch:
        """The losses of its own model, or of `weights`, with a `Sparse` completed as `merge` would."""

    async def features(self, samples: Samples, weights: Tensor | Sparse | None = None) -> Features:
        """As `evaluate`, but what a classifier's last linear layer gets of each sample, for fDBD."""

    # Its data

    @property
    def data(self) -> Samples:
        """The samples that it trains on."""

    async def absorb(self, samples: Samples, weight: float = 1.0) -> Samples:
        """Add received samples to its data at this weight, and return those that were new."""

    async def set_aside(self, samples: Samples) -> None:
        """Stop training on these, but keep them to evaluate on."""

    # Its training, which goes on by itself unless paused

    async def pause(self) -> None: ...

    async def resume(self) -> None: ...

    async def train(self, steps: int, *, cpu_hz: float | None = None) -> None:
        """Take exactly so many steps, at the node's own speed, and then stay paused.

        With `cpu_hz`, they take the time and the energy that this frequency gives, up to its `hardware`'s top.
        """

    @property
    def learning_rate(self) -> float:
        """That of its latest tick, with the schedule applied."""

    async def set_learning_rate(self, learning_rate: float) -> None:
        """Replace the scenario's rate. The schedule still applies."""

    # Its memory, which outlasts an absence

    @property
    def state(self) -> Mapping[str, Any]: ...

    async def remember(self, **values: Any) -> None:
        """Keep these in `state`. `Method.loss` and `Method.correct` find the tensors in `Batch.state`."""

    def record(self, name: str, value: float) -> None:
        """Report a measurement. The run's metrics hold its mean over each evaluation period."""

    def log(self, **values: Any) -> None:
        """Add plain values to the run's log. A `group`, as a list of nodes, also goes into the result."""

    # Its radio and wires

    def beacon(self) -> Beacon:
        """Its own latest beacon."""

    def neighbours(self) -> Sequence[Beacon]:
        """The beacons that it heard in the latest period."""

    def since_chat_s(self, peer: int) -> float:
        """The time since its last chat with `peer` began; infinite if there was none."""

    def size_of(self, message: Any) -> int:
        """The bytes that a message would be charged."""

    async def chat_with_neighbours(self) -> None:
        """Call neighbours by `Method.priority`, answer their calls, and run `Method.chat` for each. Never returns."""

    @property
    def wired(self) -> Sequence[int]:
        """The other roadside units that it now reaches over wires."""

    async def send(self, peer: int, message: Any, *, partial: bool = False, power_w: float | None = None) -> None:
        """Send to a node's `receive`: by cellular to or from the cloud, by wire between units, else by radio.

        It raises as `Link.send` does. With `power_w`, the radio goes no faster than that power allows, and its
        energy is charged.
        """

    async def broadcast(self, message: Any, *, block: int | None = None) -> None:
        """Send once, without retries, to the `receive` of every neighbour whose radio is free.

        With `block`, each gets the blocks of that many entries that it heard: of a vector as a `Sparse`, and of a
        `Quantised` or `Samples` as the like. In a pair of a plain label and one of those, the label is in every block.
        """

    async def silence(self) -> None:
        """Wait until its radio is free, so that what it sends next is fresh."""

    async def receive(self) -> Envelope:
        """The next message that was sent or broadcast to this node."""

    async def average(self, weight: float, *, lossy: bool = False) -> bool:
        """Over an ideal link, take the weighted mean of the models of all that call this at this instant.

        A node that gives a weight of 0 uploads nothing, and gets the latest mean. With `lossy`, its upload
        may be lost as in `send_ideally`. The answer is whether its model went into the mean.
        """

    async def send_ideally(self, peer: int, message: Any) -> None:
        """`send` at once and at any distance, with a packet loss drawn from the rows of the radio's table."""


class Method(Settings, Objective):
    """Override `chat` for a method of pairwise encounters, or `run` for anything else.

    Fields are the method's settings. One instance serves every node, so a node's own state lives in local
    variables or in `Node.remember`.
    """

    pools_data: ClassVar[bool] = False
    """Whether the fleet trains one model on everyone's data, as only a ceiling may."""
    ideal: ClassVar[bool] = False
    """Whether it may use the ideal link. Reports mark such a method as a ceiling."""
    roadside_units: ClassVar[int] = 0
    """How many to place for it where the scenario has none."""
    needs_units: ClassVar[bool] = True
    """Whether its `serve` is more than a help where there happen to be units."""

    async def run(self, node: Node) -> None:
        """What a learning node does. It is cancelled when the node leaves, and started again on its return."""
        if type(self).chat is not Method.chat:
            await node.chat_with_neighbours()

    async def serve(self, node: Node) -> None:
        """What a roadside unit does where vehicles learn. It has a model but no data, and by default is silent."""

    async def cloud(self, node: Node) -> None:
        """What a server on the internet does. It has a model but no data, and exists only if this is overridden."""

    def priority(self, node: Node, peer: Beacon) -> float:
        """Neighbours are called from the highest priority down, and never at 0."""
        return 1 - node.random.random()

    async def chat(self, node: Node, link: Link) -> None:
        """What both sides of a call do."""


async def next_round(node: Node, round_s: float) -> None:
    """Wait until the next whole multiple of `round_s`, as all nodes of a synchronous method do."""
    await asyncio.sleep((math.floor(node.time_s / round_s + 1e-6) + 1) * round_s - node.time_s)
