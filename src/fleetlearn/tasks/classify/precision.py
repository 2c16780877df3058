"""Features that vary too little, for their magnitude, to be held as float32."""

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

# Below this range, relative to the magnitude, float32 has fewer than about 10,000 values for a feature.
_MIN_RELATIVE_RANGE = 1e-3
_MAX_RELATIVE_ROUNDING_ERROR = 0.1


def find_offset(x: Array) -> Array | None:
    """Return the leading digits that the values of each such feature share, and 0 for other features.

    Return None if float32 is precise enough for all.
    """
    minimum, maximum = x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    is_narrow = (minimum < maximum) & (maximum - minimum < _MIN_RELATIVE_RANGE * abs(minimum))
    if not is_narrow.any():
        return None
    step = 10 ** np.ceil(np.log10(np.where(is_narrow, maximum - minimum, 1)))
    return np.where(is_narrow, np.floor(minimum / step) * step, 0)


def check_float32_resolution(x: Array, source: object, hint: str) -> None:
    """Raise `InputError` if rounding to float32 would erase much of a feature's variation."""
    if np.can_cast(x.dtype, np.float32) or (offset := find_offset(x)) is None:
        return
    for index in np.argwhere(offset).tolist():
        values = np.moveaxis(x, 0, -1)[tuple(index)].astype(np.float64)
        if (values - values.astype(np.float32)).std() > _MAX_RELATIVE_ROUNDING_ERROR * values.std():
            raise InputError(
                f"{source}: column {', '.join(map(str, index))} runs from {values.min():.15g} to {values.max():.15g}, "
                f"which float32 cannot resolve. Subtract {offset[tuple(index)]:.15g} from it{hint}."
            )
