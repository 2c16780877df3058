"""Packet loss by distance."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

# WiLabV2Xsim's packet error curve for 802.11bd MCS 5, over the path loss of 3GPP TR 37.885, every 50 m.
BUILT_IN = {
    "none": [0.0] * 10,
    "urban": [0, 0.002, 0.007, 0.020, 0.042, 0.073, 0.117, 0.175, 0.248, 0.307],
    "highway": [0, 0.004, 0.021, 0.063, 0.143, 0.266, 0.386, 0.512, 0.650, 0.741],
}


@dataclass(frozen=True)
class LossTable:
    """Interpolated between its rows, and level beyond its ends."""

    distance_m: Array
    loss: Array


def loss_table(setting: str | list[list[float]]) -> LossTable:
    """The table that `radio.loss` names or lists."""
    if isinstance(setting, list):
        if not setting or any(len(pair) != 2 for pair in setting):
            raise InputError("radio.loss: list [metres, loss] pairs, such as [[100, 0.01], [500, 0.3]].")
        return _checked(np.array(setting, float), "radio.loss")
    if setting in BUILT_IN:
        return LossTable(np.arange(50.0, 501, 50), np.array(BUILT_IN[setting], float))
    from fleetlearn.tables import METRES, SHARES, Column, read_table  # DuckDB is slow to import

    distance, loss = ["distance", "metres", "meters"], ["packet_loss", "loss_rate", "per"]
    columns = read_table(Path(setting), {"distance_m": Column(distance, METRES), "loss": Column(loss, SHARES)})
    return _checked(np.column_stack(list(columns.values())), setting)


def _checked(rows: Array, source: str) -> LossTable:
    distance_m, loss = np.unique(rows, axis=0).T.copy()
    for metres, share in zip(distance_m, loss, strict=True):
        if metres < 0 or not 0 <= share <= 1:
            raise InputError(
                f"{source}: the loss at {metres:g} m is {share:g}. "
                "Give distances from 0 up, and losses as shares from 0 to 1."
            )
    if len(repeated := distance_m[1:][np.diff(distance_m) == 0]):
        raise InputError(f"{source} gives two losses at {repeated[0]:g} m. Keep one.")
    return LossTable(distance_m, loss)
