"""Resolving the time and length units that a table does not state, from its motion and its speed column."""

from enum import Enum, auto
from itertools import product
from pathlib import Path
from typing import NamedTuple

from fleetlearn.errors import InputError
from fleetlearn.tables.units import METRES
from fleetlearn.world.movement import TELEPORT_MPS
from fleetlearn.world.traces.columns import SPEED_UNITS
from fleetlearn.world.traces.motion import Motion

UNIT_HINT = (
    "State the units with --columns (world.columns), as in time_s, time_ms, time_ns, x_m,y_m or x_ft,y_ft, "
    "or give the rate of frame numbers with --frame-rate-hz (world.frame_rate_hz)."
)
_FRAME_RATES_HZ = (0.1, 0.2, 0.5, 1, 2, 2.5, 4, 5, 8, 10, 12.5, 15, 20, 24, 25, 30, 40, 50, 60, 100)
_UNSTATED_SPEED_UNITS = [SPEED_UNITS[unit] for unit in ("mps", "kmh", "mph")]
# The max ratio between reported and implied speed to select a new unit, to confirm the assumed ones, and to keep them.
_SELECT_RATIO, _CONFIRM_RATIO, _KEEP_RATIO = 1.025, 1.05, 1.5
# Instantaneous speeds cannot be proportional to displacements over longer steps.
_MAX_PERIOD_S = 60
_MIN_DRIVING_MPS = 1


class TimeType(Enum):
    STATED = auto()
    FRAME_RATE = auto()
    """Frame numbers that were divided by the user's frame rate."""
    NUMBER = auto()
    """Numbers without a unit, assumed to be seconds."""
    FRAME = auto()
    STEP = auto()
    """A step counter that the user listed as `time`: seconds, unless a speed column contradicts it."""
    TWO_FIELDS = auto()
    """Such as 00:01, assumed to be hh:mm."""


class Scale(NamedTuple):
    """Factors for times and positions, and a notice for the user."""

    time: float = 1
    length: float = 1
    note: str = ""


def resolve_scale(path: Path, motion: Motion, time_type: TimeType, has_length_unit: bool) -> Scale:
    if motion.speed_ratio is None:
        if time_type is TimeType.FRAME:
            raise _create_frame_rate_error(path, "no speed column determines their rate")
        return Scale()
    ratio = motion.speed_ratio
    units = [motion.speed_unit_mps] if motion.speed_unit_mps else _UNSTATED_SPEED_UNITS
    if time_type is not TimeType.FRAME and any(_is_close(ratio * unit, _CONFIRM_RATIO) for unit in units):
        return Scale()
    has_length_unit = has_length_unit or motion.in_degrees
    matches = {
        scale
        for scale, unit in product(_list_candidates(motion, time_type, has_length_unit), units)
        if _is_close(ratio * unit * scale.time / scale.length, _SELECT_RATIO)
        and motion.period * scale.time <= _MAX_PERIOD_S
        # Feet with km/h would give a ratio of 1.1, which cannot be distinguished from metres with m/s.
        and not (scale.length == METRES["ft"] and unit == SPEED_UNITS["kmh"] and len(units) > 1)
    }
    if len(matches) == 1:
        (scale,) = matches
        return scale._replace(note=f"From the speed column, {scale.note}.")
    if time_type is TimeType.FRAME:
        rates = " or ".join(f"{ratio * unit:.3g}" for unit in units)
        raise _create_frame_rate_error(
            path, f"the speed column suggests {rates} Hz" + ", in m/s, km/h or mph" * (len(units) > 1)
        )
    is_fixed = has_length_unit and time_type is TimeType.STATED
    if is_fixed or (not matches and any(_is_close(ratio * unit, _KEEP_RATIO) for unit in units)):
        return Scale()
    mismatch = f"speed column is {ratio * units[0]:.3g} times the speed in m/s that times and positions imply"
    if time_type is TimeType.FRAME_RATE:
        return Scale(note=f"At the given frame rate, the {mismatch}.")
    raise InputError(f"{path}: the {mismatch}. {UNIT_HINT}")


def resolve_two_fields(path: Path, motion: Motion, is_elapsed_time: bool) -> Scale:
    """Choose between hh:mm and mm:ss by the implied speeds, for a table whose speed column does not decide."""
    if not _MIN_DRIVING_MPS <= 60 * motion.high_speed <= TELEPORT_MPS:
        return Scale()
    if is_elapsed_time and motion.high_speed < _MIN_DRIVING_MPS:
        return Scale(1 / 60, note="Times are read as mm:ss, because as hh:mm no vehicle would reach driving speed.")
    raise InputError(
        f"{path}: times could be hh:mm, with speeds up to {motion.high_speed:.2g} m/s, or mm:ss, with speeds up to "
        f"{60 * motion.high_speed:.2g} m/s. Name the column time_hhmm or time_mmss with --columns (world.columns)."
    )


def _list_candidates(motion: Motion, time_type: TimeType, has_length_unit: bool) -> list[Scale]:
    """Return the alternatives to the assumed units. Each changes either the time or the length."""
    frames = [Scale(1 / rate, note=f"times are frame numbers at {rate:g} Hz") for rate in _FRAME_RATES_HZ]
    if time_type in (TimeType.FRAME, TimeType.STEP):
        return frames
    candidates = []
    if time_type is TimeType.NUMBER:
        units = {"milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
        candidates += [Scale(factor, note=f"times are in {unit}") for unit, factor in units.items()]
        candidates += [scale for scale in frames if scale.time < 1 and motion.period == 1]
    if time_type is TimeType.TWO_FIELDS:
        candidates.append(Scale(1 / 60, note="times are mm:ss"))
    if not has_length_unit:
        candidates += [Scale(1, METRES[unit], f"positions are in {unit}") for unit in ("ft", "cm", "km")]
    return candidates


def _is_close(ratio: float, max_ratio: float) -> bool:
    return 1 / max_ratio <= ratio <= max_ratio


def _create_frame_rate_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path}: times are frame or step numbers, and {cause}. "
        "Give the rate with --frame-rate-hz (in a scenario, world.frame_rate_hz); it is 1 for seconds."
    )
