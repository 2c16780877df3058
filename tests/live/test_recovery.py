"""Collapsed models, false claims, incompatible peers, damaged files and rotated records."""

import asyncio
import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fleetlearn
from fleetlearn.learning.quantisation import Quantised
from fleetlearn.live.device.inflow import Inflow
from fleetlearn.live.device.records import read_outcomes
from fleetlearn.live.settings import DeviceTaskSettings
from fleetlearn.methods import CachedDfl, Convoy
from fleetlearn.methods.cached_dfl import Cached
from tests.devices import until
from tests.fleets import Script, blobs, moving, simulate
from tests.live.test_study import studying


async def publish_model(study, learner):
    learner.steps_allowed = 30
    study.trainer.advance(30)
    await study.check()
    assert study.values()["models_published"] == 1
    return study.trainer.weights.clone(), study.scores


@pytest.mark.parametrize("scale", [30, 1e30])
def test_exploded_model_is_rejected_and_rolled_back_at_next_check(scale):
    async def check_rollback(study, learner):
        published, scores = await publish_model(study, learner)
        study.trainer.weights.normal_(std=scale, generator=torch.Generator().manual_seed(0))
        assert not study.validate_merge()
        await study.check()
        assert torch.equal(study.trainer.weights, published) and study.scores == scores
        assert study.values()["recoveries"] == 1 and not study.trainer.state.optimizer["squares"].any()

    studying(check_rollback)


def test_constant_model_is_rolled_back_after_three_checks_and_not_merged_again():
    async def check_rollback(study, learner):
        published, _ = await publish_model(study, learner)
        study.trainer.weights.zero_()
        assert study.validate_merge()
        for expected_count in (0, 0, 1):
            await study.check()
            assert study.values()["recoveries"] == expected_count
        assert torch.equal(study.trainer.weights, published) and study.validate_merge()
        for factor in (0, 0.1):
            study.trainer.weights.copy_(factor * published)
            assert not study.validate_merge()

    # The classes are separable, so twice the published loss is below the uniform loss.
    x, y = blobs(300)
    Path("data").mkdir()
    np.savez("data/separable.npz", x=x + 4 * np.eye(6)[y], y=y)
    studying(check_rollback)


def test_worse_model_is_kept_if_informative_or_temporary():
    async def check_no_rollback(study, learner):
        published, _ = await publish_model(study, learner)
        for factor in (0.5, 0.5, 0.5, 0.5, -1, -1, 1, -1, -1):
            study.trainer.weights.copy_(factor * published)
            assert study.validate_merge()
            await study.check()
        assert study.values()["recoveries"] == 0

    studying(check_no_rollback)


_MERGER = """
import fleetlearn, torch

class Merger(fleetlearn.Method):
    async def run(self, node):
        await node.pause()
        weights = await node.weights()
        results = [await node.merge(scale * torch.randn_like(weights), 0.5) for scale in (1e6, 1e30)]
        is_unchanged = torch.equal(weights, await node.weights())
        results += [await node.merge(scale * torch.randn_like(weights), 0.5) for scale in (0.1, 100)]
        node.log(results=results, is_unchanged=is_unchanged)
"""


def test_device_undoes_harmful_merges_with_and_without_validation_samples(fleet):
    Path("merger.py").write_text(_MERGER)
    with_data, without_data = (fleet.add(name, {"method": "merger.py:Merger"}) for name in "ab")
    for device, last_result in ((with_data.give().start(), False), (without_data.start(), True)):
        entry = json.loads(until((device.state / "log.jsonl").read_text))
        assert entry["results"] == [False, False, True, last_result] and entry["is_unchanged"]
        assert device.metric("updates_refused") == 3 - last_result


@pytest.mark.parametrize("claim", [2**53 - 1, 10**400], ids=["2**53 - 1", "10**400"])
def test_convoy_keeps_merging_after_huge_experience_claim(claim):
    async def send_claim(node):
        await asyncio.sleep(5)
        await node.broadcast((claim, Quantised.of(await node.weights(), 8, node.random)))

    nodes = {2: {"method": Script(script=send_claim)}}
    trainer = simulate(Convoy(every_s=2), moving(0, 10, 20, duration_s=40), nodes=nodes).trainer
    control = simulate(Convoy(every_s=1000), moving(0, 10, 20, duration_s=40)).trainer
    assert [learner.state["experience"] for learner in trainer.learners[:2]] == pytest.approx([1e6, 1e6], abs=10)
    assert torch.dist(*trainer.weights[:2]) < 0.5 * torch.dist(*control.weights[:2])


def test_cached_dfl_drops_model_with_timestamp_far_in_future():
    cache = [Cached(owner, time_s, 1, torch.zeros(1)) for owner, time_s in enumerate((1e18, 1002, 990))]
    node = SimpleNamespace(time_s=1000, state={"cache": cache})
    assert [cached.owner for cached in CachedDfl().cache(node)] == [1, 2]


def test_models_from_peer_with_another_method_are_rejected(fleet):
    Path("other.py").write_text("from fleetlearn.methods import Convoy\nclass Other(Convoy):\n    every_s: float = 0.5")
    receiver = fleet.add("receiver", {"method": "convoy"}).start()
    sender = fleet.add("sender", {"method": "other.py:Other", "network.peers": [receiver.address]}).give().start()
    until(lambda: receiver.metric("refused", "method") and sender.metric("models_sent"))
    assert sender.metric("models_delivered") == 0


def test_handshake_digest_follows_model_code_but_not_comments_and_state_still_opens():
    digests = []

    async def record_digest(study, _learner):
        digests.append(study.digest)
        await study.save({})

    source = """from torch import nn
from activation import activate
class Net(nn.Linear):
    def forward(self, x):
        return activate(super().forward(x))
def build(shape, classes):
    return Net(6, classes)
"""
    for model_source, function in (
        (source, "relu"),
        ("# A comment.\n" + source.replace("\n", "\r\n"), "relu"),
        (source, "sigmoid"),
        (source.replace("forward(x)", "forward(2 * x)"), "relu"),
    ):
        Path("net.py").write_text(model_source, newline="")
        Path("activation.py").write_text(f"from torch import {function} as activate")
        studying(record_digest, model=f"{Path.cwd()}/net.py:build")
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_damaged_files_are_counted_and_other_files_are_read():
    Path("data/0").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(100, 132, (320, 320, 3), np.uint8)
    Image.fromarray(pixels).save("data/0/valid.png")
    content = Path("data/0/valid.png").read_bytes()
    offsets = range(4096, len(content), 4096)
    for offset in offsets:
        Path(f"data/0/damaged{offset}.png").write_bytes(content[:offset].ljust(len(content), b"\0"))
    np.savez(buffer := io.BytesIO(), x=np.zeros((1, 8, 8, 3)), y=[0])
    archive = bytearray(buffer.getvalue())
    archive[archive.index(b"PK\x01\x02") + 10] = 99  # an unknown compression method
    Path("data/damaged.npz").write_bytes(archive)
    inflow = Inflow(DeviceTaskSettings(shape=[8, 8, 3], pixels=True))
    assert [len(batch.y) for batch in inflow.news()] == [1] and inflow.files_refused == len(offsets) + 1


def test_report_counts_survive_rotation_and_restart(fleet, monkeypatch):
    monkeypatch.setattr("fleetlearn.live.device.journal.MAX_JOURNAL_BYTES", 150)
    first = fleet.add("first").give().start()
    second = fleet.add("second", {"network.peers": [first.address]}).give(seed=1).start()
    until(lambda: first.metric("models_delivered") >= 4)
    assert (first.stop(), second.stop()) == (0, 0)
    until(first.start().get_health)
    assert first.stop() == 0
    fleetlearn.write_report(fleet.folder)
    (result,) = fleetlearn.load(fleet.folder)
    assert result.model_outcomes["delivered"] == result.models_received >= 7
    assert sum(result.model_outcomes.values()) == result.models_sent and result.simulated_s >= 3
    assert sum(path.read_text().count("delivered") for path in first.state.glob("ledger*.csv")) < 4


def test_outcomes_of_released_node_directory_come_from_its_ledger():
    Path("ledger.csv").write_text("content,outcome,energy_j\nmodel,lost,\nmodel,delivered,\nsamples,lost,\nmodel,lo")
    assert read_outcomes(Path(), {"models_delivered": 5}) == {"lost": 1, "delivered": 5}
