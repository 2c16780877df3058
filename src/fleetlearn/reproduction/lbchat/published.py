"""The experiments of the LbChat paper, and what it reports of them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Variant:
    label: str
    method: str
    lossless: tuple[str, tuple[int, ...]]
    """The paper's table without wireless loss, and its success rates in percent for the five tasks."""
    lossy: tuple[str, tuple[int, ...]]
    settings: dict[str, Any] = field(default_factory=dict)
    received_percent: int | None = None
    """The share of models that the paper says arrive under wireless loss."""
    learning_rate: float | None = None
    """Where tuning found a better one than the scenario's."""


VARIANTS = {
    "proxskip": Variant(
        "ProxSkip", "proxskip", ("II", (100, 100, 99, 94, 83)), ("III", (100, 100, 93, 87, 75)), {}, 60, 0.008
    ),
    "rsu-l": Variant("RSU-L", "rsu-l", ("II", (100, 100, 97, 89, 77)), ("III", (100, 99, 89, 83, 69)), {}, 60),
    "dfl-dds": Variant("DFL-DDS", "dfl-dds", ("II", (100, 100, 90, 81, 67)), ("III", (100, 96, 79, 72, 57)), {}, 52),
    "powerloss": Variant("DP", "powerloss", ("II", (100, 100, 89, 80, 65)), ("III", (100, 95, 78, 70, 54)), {}, 51),
    "lbchat": Variant("LbChat", "lbchat", ("II", (100, 100, 97, 90, 78)), ("III", (100, 100, 93, 86, 74)), {}, 87),
    "coreset-1500": Variant(
        "coreset 1,500",
        "lbchat",
        ("IV", (100, 100, 91, 84, 72)),
        ("IV", (100, 100, 87, 80, 68)),
        {"coreset_size": 1500},
    ),
    "coreset-15": Variant(
        "coreset 15", "lbchat", ("IV", (100, 100, 89, 82, 70)), ("IV", (100, 99, 85, 78, 66)), {"coreset_size": 15}
    ),
    "equal-compression": Variant(
        "equal ratios",
        "lbchat",
        ("V", (100, 100, 91, 83, 71)),
        ("V", (100, 100, 85, 78, 66)),
        {"adaptive_compression": False},
    ),
    "plain-average": Variant(
        "plain average",
        "lbchat",
        ("VI", (100, 100, 95, 88, 75)),
        ("VI", (100, 98, 90, 83, 70)),
        {"weighted_merge": False},
    ),
    "sco": Variant("SCO", "sco", ("VII", (100, 100, 96, 89, 77)), ("VII", (100, 100, 92, 84, 72))),
}

TABLES = {
    "II": "driving success without wireless loss",
    "III": "driving success with wireless loss",
    "IV": "other coreset sizes",
    "V": "equal compression ratios",
    "VI": "merging by plain averages",
    "VII": "sharing coresets only",
}

SCO_SLOWDOWN = 1.5
"""The least that the paper reports."""

_COMPARED = ("proxskip", "rsu-l", "dfl-dds", "powerloss", "lbchat")
_SCO_IS_SLOWER = "SCO reaches a loss like LbChat's, but takes 1.5 to 1.8 times as long."
FIGURES = [
    ("Figure 2a", _COMPARED, False, "LbChat ends near ProxSkip and RSU-L, and visibly below DFL-DDS and DP."),
    ("Figure 2b", _COMPARED, True, "All losses rise, LbChat's least, and it ends almost level with ProxSkip."),
    ("Figure 3a", ("lbchat", "sco"), False, _SCO_IS_SLOWER),
    ("Figure 3b", ("lbchat", "sco"), True, _SCO_IS_SLOWER),
]
"""Each figure's name, its variants, whether it has wireless loss, and what the paper's text says it shows."""
