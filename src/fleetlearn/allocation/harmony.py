"""The paper's Algorithm 2: self-adaptive global-best harmony search (Pan et al., 2010) for one value in (0, 1)."""

from collections.abc import Callable, Iterator
from statistics import fmean

import numpy as np

# Table II.
_MEMORY, _IMPROVISATIONS, _UPDATE_PERIOD = 5, 6000, 100
_NARROWEST, _WIDEST = 0.0005, 0.05
_RECALL, _ADJUST = (0.95, 0.01), (0.3, 0.05)


def search(badness: Callable[[float], float], start: float, random: np.random.Generator) -> Iterator[list[float]]:
    """The memory, best first, after each improvisation. It begins with `start` and random values."""
    memory = sorted((badness(value), value) for value in [start, *random.random(_MEMORY - 1).tolist()])
    values = [value for _, value in memory]
    mean_recall, mean_adjust = _RECALL[0], _ADJUST[0]
    successes: list[tuple[float, float]] = []
    draws = np.hstack([random.random((_IMPROVISATIONS, 4)), random.normal(size=(_IMPROVISATIONS, 2))])
    for number, (first, second, third, which, *noise) in enumerate(draws.tolist(), 1):
        recall, adjust = mean_recall + _RECALL[1] * noise[0], mean_adjust + _ADJUST[1] * noise[1]
        bandwidth = max(_NARROWEST, _WIDEST - (_WIDEST - _NARROWEST) * 2 * number / _IMPROVISATIONS)  # Eq. 32
        if first >= recall:
            value = third
        elif second < adjust:
            value = values[0]
        else:
            value = values[int(which * _MEMORY)] + (2 * third - 1) * bandwidth
        if 0 < value < 1 and (score := badness(value)) < memory[-1][0]:
            memory = sorted([*memory[:-1], (score, value)])
            values = [value for _, value in memory]
            successes.append((recall, adjust))
        if number % _UPDATE_PERIOD == 0 and successes:
            mean_recall, mean_adjust = map(fmean, zip(*successes, strict=True))
            successes = []
        yield values
