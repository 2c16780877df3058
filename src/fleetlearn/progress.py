"""How long work says how far it has come."""

from collections.abc import Callable

type Progress = Callable[[str, float], None]
"""Called with the name of a piece of work and the share of it that is done."""


def silent(_work: str, _done: float) -> None:
    """The `Progress` that shows nothing."""
