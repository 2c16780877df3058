import math

import numpy as np
import pytest
import torch
from scipy.optimize import brute
from scipy.stats import entropy
from torch import nn

from fleetlearn.learning.problem import Problem
from fleetlearn.learning.samples import Samples
from fleetlearn.methods import DflDds, FedAvg, LbChat, Powerloss, ProxSkip, RsuL
from fleetlearn.methods.dfl_dds import diversifying_share
from fleetlearn.radio.model import Radio
from fleetlearn.radio.settings import RadioSettings
from tests.fleets import PER_NODE, moving, simulate

# Each node holds one equation, so its gradients are exact, and no weights satisfy all five.
X = torch.tensor([[1.0, 0], [0, 0.4], [1.2, 1], [-0.5, 1], [0.3, -1.4]])
Y = torch.tensor([1.0, -2, 3, 0.5, 2])


class Equations:
    groups, sample_bytes = np.zeros(len(Y), int), 12

    def batch(self, ids, seed=None):
        return (X[ids],), Y[ids]


def distance_from_the_optimum(method, **radio):
    torch.manual_seed(0)
    task = Problem(nn.Linear(2, 1, bias=False), Equations(), Equations(), lambda guess, y: (guess[:, 0] - y) ** 2 / 2)
    training = {"optimizer": "sgd", "schedule": "constant", "learning_rate": 0.2, "batch_size": 1}
    nodes = {node: {"data": Samples.of(np.array([node]))} for node in range(5)}
    simulation = simulate(
        method, moving(*[0] * 5, duration_s=900), task=task, training=training, nodes=nodes, radio=radio
    )
    optimum = np.linalg.lstsq(X.numpy(), Y.numpy())[0]
    return np.abs(simulation.trainer.weights.numpy() - optimum).max(), simulation


def test_proxskip_reaches_the_optimum_where_fedavg_with_the_same_local_steps_stays_biased():
    assert distance_from_the_optimum(ProxSkip(probability=0.2))[0] < 1e-4
    assert distance_from_the_optimum(FedAvg(round_s=5))[0] > 0.05


def test_proxskips_corrections_sum_to_zero_also_when_uploads_are_lost():
    distance, simulation = distance_from_the_optimum(ProxSkip(probability=0.2), loss="urban", model_mb=52)
    corrections = torch.stack([learner.state["drift"] for learner in simulation.trainer.learners])
    assert simulation.ledger.model_outcomes["lost"] > 100
    assert corrections.sum(0).abs().max() < 1e-4 < 0.5 < corrections.abs().max()
    assert distance < 1e-2


def test_a_loss_drawn_from_the_urban_table_lets_about_half_of_the_papers_models_through():
    radio, random = Radio.of(RadioSettings()), np.random.default_rng(0)
    arrived, sent_bytes = np.array([radio.draw_transfer(52e6, random) for _ in range(3000)]).T
    assert arrived.mean() == pytest.approx(np.mean((1 - radio.table.loss**4) ** 34_667), abs=0.03)
    assert 52e6 - 1 < sent_bytes[arrived == 1].min() <= sent_bytes.max() < 52e6 / (1 - 0.307)


def test_a_roadside_unit_mixes_what_passing_vehicles_bring_and_returns_it():
    class Marked(RsuL):
        async def run(self, node):
            await node.pause()
            await node.merge(await node.weights() * 0 + 8 * node.number, 1)
            await super().run(node)

    movement = moving((0, (0, 9)), (0, (10, 20)), 5000, duration_s=20, roadside=[30])
    simulation = simulate(Marked(share=0.25, every_s=9), movement)
    assert [set(row.tolist()) for row in simulation.trainer.weights[:4]] == [{0}, {2}, {16}, {2}]


def test_dfl_dds_takes_the_share_that_brings_its_sources_nearest_to_their_sizes():
    own, theirs = {0: (9.0, 100), 1: (1.0, 100)}, {1: (2.0, 100), 2: (6.0, 200)}
    share, merged = diversifying_share(own, theirs)

    def divergence(peers):
        return entropy((1 - peers) * np.array([0.9, 0.1, 0]) + peers * np.array([0, 0.25, 0.75]), [1, 1, 2])

    assert share == pytest.approx(brute(divergence, [(0, 1)], Ns=1001, finish=None), abs=2e-3)
    assert merged[2] == (pytest.approx(6 * share, abs=1e-3), 200)


def test_dfl_dds_fits_each_swap_into_its_round():
    rows = simulate(DflDds(round_s=15), moving(0, 50, duration_s=60), radio={"model_mb": 52}).rows
    models = [row for row in rows if row["content"] == "model"]
    assert len(models) >= 6
    assert all(row["start_s"] // 15 == row["end_s"] // 15 or row["outcome"] == "cut" for row in models)


@pytest.mark.parametrize("method", [Powerloss(budget_s=10), LbChat(budget_s=10, adaptive_compression=False)])
def test_a_budget_allows_for_retransmissions(method):
    radio = {"model_mb": 52, "loss": [[0, 0.25]], "retries": 12}
    first, second, *_ = (row for row in simulate(method, moving(0, 50), radio=radio).rows if row["content"] == "model")
    assert 9.5 < second["end_s"] - first["start_s"] < 10.01


def test_powerloss_validates_on_samples_that_it_never_trains_on_and_prefers_the_lower_loss():
    learner = simulate(Powerloss(), moving(0, 50)).trainer.learners[0]
    assert sorted([*learner.holding.samples.ids, *learner.state["validation"].ids]) == list(range(PER_NODE))
    worths = [Powerloss.worth(loss) for loss in (0, 0.01, 0.9, 1.1, 50, math.inf)]
    assert worths == sorted(set(worths), reverse=True)
    assert worths[1] == pytest.approx(-math.log(0.01), rel=0.01)
