"""Each vehicle of a trace learns, from its own track as it drives, where it will be in the next seconds.

fleetlearn compare --methods local,gossip --set task.name=examples/trajectory.py:task --set world.trace=fcd.xml
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from fleetlearn import Fleet, Task

PAST_S, AHEAD_S, SCALE_M = 5, 3, 10


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory, self.head = nn.LSTM(2, 32, batch_first=True), nn.Linear(32, 2 * AHEAD_S)

    def forward(self, steps_m: Tensor) -> Tensor:
        return SCALE_M * self.head(self.memory(steps_m / SCALE_M)[0][:, -1]).view(-1, AHEAD_S, 2).cumsum(1)


def error_m(guess: Tensor, truth: Tensor) -> Tensor:
    return (guess - truth).norm(dim=-1)


def task(fleet: Fleet) -> Task:
    """Every fifth vehicle's track is the test set, and that vehicle has no data of its own."""
    windows, owners, known_s = [], [], []
    for node in range(fleet.nodes):
        track = fleet.track(node)
        for end in range(PAST_S + AHEAD_S, len(track)):
            if np.isfinite(window := track[end - PAST_S - AHEAD_S : end + 1]).all():
                windows.append(window - window[PAST_S])
                owners.append(node)
                known_s.append(end)
    places = torch.tensor(np.array(windows))
    data = TensorDataset(places[:, : PAST_S + 1].diff(dim=1), places[:, PAST_S + 1 :])
    train, test = (np.flatnonzero((np.array(owners) % 5 == 0) == held_out) for held_out in (False, True))
    return Task(
        Forecaster(),
        Subset(data, train.tolist()),
        Subset(data, test.tolist()),
        loss=error_m,
        metrics={"final_error_m": lambda guess, truth: error_m(guess, truth)[:, -1]},
        owners=np.array(owners)[train],
        arrival_s=np.array(known_s)[train],
    )
