"""The type of a NumPy array of any shape and element type."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
