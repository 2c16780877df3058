"""A link whose rate follows Shannon's formula over distance, and which a passing train disturbs each minute.

fleetlearn run demo --set radio.link_model=examples/shannon.py:link
"""

import numpy as np


def link(sender_m: np.ndarray, receiver_m: np.ndarray, times_s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distance_m = np.maximum(1, np.linalg.norm(sender_m - receiver_m, axis=1))
    signal_to_noise = (400 / distance_m) ** 2.7
    return 10e6 * np.log2(1 + signal_to_noise), np.where(times_s % 60 < 5, 0.5, 0.01)
