"""A device's samples, published models and positions, without a network."""

import asyncio
import resource
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fleetlearn.errors import InputError
from fleetlearn.learning.samples import Samples
from fleetlearn.live.device.inflow import Inflow
from fleetlearn.live.device.journal import Journal
from fleetlearn.live.device.study import Study
from fleetlearn.live.position import position_of
from fleetlearn.live.settings import DeviceTaskSettings, NodeConfig, PositionSettings
from fleetlearn.live.worker import ModelThread
from fleetlearn.methods.local import Local
from tests.fleets import blobs, save_blobs


def studying(steps, **task):
    """Run a coroutine on a node that has read the data folder."""

    async def main():
        config = NodeConfig(
            folder=".", task={"shape": [6], "classes": ["0", "1", "2"], **task}, training={"learning_rate": 0.01}
        )
        with closing(ModelThread()) as thread:
            study = Study(config, "local", Local(), 0, thread)
            await study.take_in_files()
            await study.restore()
            await steps(study, study.trainer.learners[0])

    if not Path("data").exists():
        Path("data").mkdir()
        save_blobs("data/own.npz")
    asyncio.run(main())


def test_only_a_better_model_is_published_and_the_one_before_is_kept():
    model, previous = Path("model.safetensors"), Path("previous.safetensors")

    async def steps(study, learner):
        await study.check()
        assert not model.exists()
        learner.steps_allowed = 20
        study.trainer.advance(3)
        await study.check()
        first = model.read_bytes()
        study.trainer.advance(20)
        await study.check()
        second, weights = model.read_bytes(), study.trainer.weights.clone()
        assert previous.read_bytes() == first != second

        study.trainer.weights.neg_()
        await study.check()
        study.trainer.weights.fill_(torch.nan)
        await study.check()
        assert (previous.read_bytes(), model.read_bytes()) == (first, second)
        assert torch.equal(study.trainer.weights, weights)
        assert [study.values()[name] for name in ("models_published", "models_withheld", "recoveries")] == [2, 1, 1]

    studying(steps)


def test_received_samples_take_bounded_room_and_what_a_method_remembers_outlasts_them_and_a_restart():
    kept = {}

    async def before(study, learner):
        ids = study.store.take_in(*map(torch.from_numpy, blobs(5, seed=1)))
        learner.state.update(coreset=Samples.of(ids, 2), built_s=3.0)
        for seed in range(2, 40):
            learner.holding.add(Samples.of(study.store.take_in(*map(torch.from_numpy, blobs(10, seed=seed)))))
        kept["ids"] = learner.holding.samples.ids
        learner.steps_allowed = 3
        study.trainer.advance(3)
        kept.update(
            held=set(map(bytes, study.store.digests[learner.holding.samples.ids])), weights=study.trainer.weights
        )
        assert len(kept["held"]) == 32 and len(learner.holding.former.samples) <= 96
        await study.save({})

    async def after(study, learner):
        coreset = learner.state["coreset"]
        assert np.array_equal(learner.holding.samples.ids, kept["ids"])
        assert np.array_equal(study.store.labelled.x[coreset.ids], blobs(5, seed=1)[0]) and set(coreset.weights) == {2}
        assert set(map(bytes, study.store.digests[learner.holding.samples.ids])) == kept["held"]
        assert torch.equal(study.trainer.weights, kept["weights"]) and learner.steps_taken == 3
        assert study.trainer.state.optimizer["steps"].unique().tolist() == [3]

    studying(before, storage=32)
    studying(after, storage=32)
    with pytest.raises(InputError, match="another model"):
        studying(after, classes=["0", "1", "2", "3"])
    Path("state.safetensors").write_bytes(b"junk")
    with pytest.raises(InputError, match="damaged"):
        studying(after)


def test_images_come_in_as_they_appear_and_a_track_is_never_parted(caplog):
    inflow = Inflow(DeviceTaskSettings(shape=[8, 8, 3], pixels=True, classes=["stop", "yield"]))
    for name in ("yield", "bicycle"):
        Path("data", name).mkdir(parents=True)
    for track in range(20):
        for frame in range(2):
            Image.new("RGB", (20, 20), (track, frame, 0)).save(f"data/yield/{track}_{frame}.png")
    ((x, y, is_held_out),) = inflow.news()
    assert x.shape == (40, 8, 8, 3) and set(y) == {1} and 0 < is_held_out.sum() < 20
    assert not set(x[is_held_out, 0, 0, 0]) & set(x[~is_held_out, 0, 0, 0])
    shutil.copy("data/yield/0_0.png", "data/bicycle")
    np.savez("data/more.npz", x=np.ones((2, 8, 8, 3)), y=["stop", "stop"])
    ((x, y, _),) = inflow.news()
    assert (x.min(), y.tolist(), inflow.files_refused) == (255, [0, 0], 1) and "not among task.classes" in caplog.text
    assert list(inflow.news()) == []


def test_a_trace_in_degrees_is_replayed_around_the_fleets_origin_over_and_over():
    rows = (
        f"{name},{t},48,{11 + start + t * 10 / 74_625}" for name, start in (("a", 0), ("b", 0.01)) for t in range(61)
    )
    Path("trace.csv").write_text("\n".join(["id,time,lat,lon", *rows]))
    position = position_of(PositionSettings(trace="trace.csv", vehicle="a", origin=[48, 11]))
    assert np.allclose(position.plan(600 + 20)[:2], [[200, 0], [250, 0]], atol=0.5)
    assert position.speed_mps(620) == pytest.approx(10, abs=0.01)
    fixed = position_of(PositionSettings(lat_lon=[48.001, 11], origin=[48, 11]))
    assert np.allclose(fixed.plan(0), [0, 111.2], atol=0.1)
    with pytest.raises(InputError, match="Choose from: a, b"):
        position_of(PositionSettings(trace="trace.csv"))


def test_a_journal_keeps_two_files_with_headers_and_survives_half_a_line(monkeypatch):
    monkeypatch.setattr("fleetlearn.live.device.journal.MAX_JOURNAL_BYTES", 8)
    Path("rows.csv").write_text("a,b\n1,")
    journal = Journal(Path("rows.csv"), has_header=True)
    for text in ("a,b\n2,3\n", "4,5\n"):
        journal.write(text)
        journal.set_aside()
        journal.save()
    assert (Path("rows-older.csv").read_text(), Path("rows.csv").read_text()) == ("a,b\n1,\n2,3\n", "a,b\n4,5\n")


def test_lines_that_the_disk_did_not_take_are_saved_once_when_it_has_room_again():
    journal, limits = Journal(Path("rows.csv"), has_header=True), resource.getrlimit(resource.RLIMIT_FSIZE)
    journal.write("a,b\n1,2\n3,4\n")
    journal.set_aside()
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            journal.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    journal.write("5,6\n")
    journal.set_aside()
    journal.save()
    assert Path("rows.csv").read_text() == "a,b\n1,2\n3,4\n5,6\n"


def test_a_cameras_numbered_photographs_are_not_one_track():
    Path("data/stop").mkdir(parents=True)
    for number in range(30):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"data/stop/IMG_{number:04}.png")
    (found,) = Inflow(DeviceTaskSettings(shape=[8, 8, 3], pixels=True, classes=["stop", "yield"])).news()
    assert 0 < found.is_held_out.sum() < 15
