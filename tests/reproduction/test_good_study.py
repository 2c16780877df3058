import json
from pathlib import Path

import numpy as np
import pytest

import fleetlearn
from fleetlearn.reproduction.good import experiments


def save_images(name, shape, classes, level):
    random, y = np.random.default_rng(level), np.arange(100 * classes) % classes
    x = level + 40 * random.random((classes, *shape))[y] + 10 * random.random((len(y), *shape))
    np.savez(name, x=x.astype(np.uint8), y=y)


def test_any_two_image_sets_are_studied_and_other_data_overwrites_nothing(monkeypatch):
    kept = [each for each in experiments.VARIANTS if each.label in ("GOOD", "local", "M = 10")]
    monkeypatch.setattr(experiments, "VARIANTS", kept)
    save_images("grey.npz", (12, 12), 3, 0)
    save_images("colour.npz", (40, 40, 3), 4, 200)
    values = fleetlearn.reproduce("good", quick=True, data=["grey.npz", "colour.npz"], out="out")
    json.dumps(values, allow_nan=False)
    ring, local, mesh, *_ = values["figures"]
    assert (ring["true_groups"], mesh["true_groups"], local["transmissions"]) == (1, 1, 0)
    assert (ring["transmissions"], mesh["transmissions"]) == (600 + 6 * 9, 600 + 3 * 9)
    assert ring["accuracy"] > ring["other_domain"]
    assert "CIFAR-10" in Path(values["report"]).read_text()
    with pytest.raises(fleetlearn.InputError, match="other data"):
        fleetlearn.reproduce("good", quick=True, data=["colour.npz", "grey.npz"], out="out")
    with pytest.raises(fleetlearn.InputError, match="two image sets"):
        fleetlearn.reproduce("good", data=["grey.npz"])
