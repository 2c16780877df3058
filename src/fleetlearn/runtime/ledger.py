"""The record of everything that was sent, and of metered training, streamed to a CSV file."""

import csv
from collections import Counter, defaultdict
from typing import Literal, TextIO

from fleetlearn.protocol.messages import Parcel

type Outcome = Literal["delivered", "lost", "out_of_range", "left", "unheard", "cut"]
COLUMNS = (
    "start_s",
    "end_s",
    "sender",
    "receiver",
    "link",
    "content",
    "payload_bytes",
    "sent_bytes",
    "samples",
    "outcome",
    "energy_j",
)


class Ledger:
    def __init__(self, file: TextIO) -> None:
        self._rows = csv.writer(file, lineterminator="\n")
        self._rows.writerow(COLUMNS)
        self.bytes_sent = self.models_sent = self.samples_shared = 0
        self.models_received: float = 0
        """A model that arrives in part counts as the fraction delivered, here and in `model_outcomes`."""
        self.energy_j: float | None = None
        """None until a method sets a frequency or a power."""
        self.bytes_by_link: Counter[str] = Counter()
        self.model_outcomes: dict[str, float] = defaultdict(int)

    def enter(
        self,
        span_s: tuple[float, float],
        sender: int | None,
        receiver: int | None,
        link: str,
        parcel: Parcel,
        sent_bytes: float,
        outcome: Outcome,
        *,
        content: str | None = None,
        counted: bool = True,
        energy_j: float | None = None,
        delivered_fraction: float | None = None,
    ) -> None:
        """Add a row. Its models and samples are not `counted` where another row ends the same journey.

        `delivered_fraction` is the part of `parcel` that the receiver got. By default it is 1 or 0, by `outcome`.
        """
        sent_bytes = round(sent_bytes)
        self.bytes_sent += sent_bytes
        self.bytes_by_link[link] += sent_bytes
        if energy_j is not None:
            self.energy_j = (self.energy_j or 0) + energy_j
        samples = parcel.sample_count
        if counted:
            self._count_models(parcel.models, outcome, delivered_fraction)
            if outcome == "delivered":
                self.samples_shared += samples
        self._rows.writerow(
            (
                f"{span_s[0]:.6f}",
                f"{span_s[1]:.6f}",
                sender,
                receiver,
                link,
                content or parcel.content,
                parcel.size_bytes,
                sent_bytes,
                samples,
                outcome,
                None if energy_j is None else f"{energy_j:.6g}",
            )
        )

    def _count_models(self, model_count: int, outcome: Outcome, delivered_fraction: float | None) -> None:
        fraction = outcome == "delivered" if delivered_fraction is None else delivered_fraction
        received_count = model_count * (int(fraction) if fraction in (0, 1) else fraction)
        self.models_sent += model_count
        self.models_received += received_count
        failure = "lost" if outcome == "delivered" else outcome
        for name, count in (("delivered", received_count), (failure, model_count - received_count)):
            if count:
                self.model_outcomes[name] += count
