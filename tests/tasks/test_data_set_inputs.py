"""What a model receives from arrays, tables and image files."""

from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import fleetlearn
from fleetlearn.errors import InputError
from fleetlearn.live.device.inflow import Inflow
from fleetlearn.live.settings import DeviceTaskSettings
from fleetlearn.progress import silent
from fleetlearn.tasks.classify.folders import read_folders, read_pixels
from fleetlearn.tasks.classify.task import classify_task, read_dataset
from fleetlearn.tasks.settings import TaskSettings
from tests.fleets import moving

LABELS = np.arange(60) % 3
BYTES = np.random.default_rng(0).integers(256, size=(60, 8, 6), dtype=np.uint8)
RAMP = np.tile(np.linspace(0, 1, 4), (4, 1))
MODELS = """
from torch import nn

class Cast(nn.Module):
    def forward(self, x):
        return x.long() % 256

class Shift(nn.Module):
    def forward(self, x):
        return (x - 1.7e9).float()

def convolve(shape, classes):
    return nn.Sequential(nn.Conv1d(shape[0], 2, shape[1]), nn.Flatten(), nn.Linear(2, classes))

def flatten(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))

def embed(shape, classes):
    return nn.Sequential(nn.Embedding(256, 2), *flatten(shape, classes))

def cast_and_embed(shape, classes):
    return nn.Sequential(Cast(), *embed(shape, classes))

def shift(shape, classes):
    return nn.Sequential(Shift(), *flatten(shape, classes))

def three_outputs(shape, classes):
    return flatten(shape, 3)

def four_outputs(shape, classes):
    return flatten(shape, 4)
"""


def create_task(x, y=LABELS, model=None, arrays=None, **settings):
    np.savez("data.npz", x=x, y=y, **arrays or {})
    Path("models.py").write_text(MODELS)
    model = model and f"{Path('models.py').absolute()}:{model}"
    return classify_task(TaskSettings(data="data.npz", model=model, **settings), 0, silent)(moving(0, 0, 0))


@pytest.mark.parametrize(
    ("x", "model", "dtype"),
    [
        (BYTES, "convolve", torch.float32),
        (BYTES / 8, "convolve", torch.float32),
        (BYTES.astype(np.uint16) * 20, "convolve", torch.float32),
        (BYTES[..., :3], None, torch.float32),
        (BYTES[:, 0].astype(np.int16), "flatten", torch.float32),
        (BYTES[:, 0].astype(np.int16), "embed", torch.int64),
        (BYTES[:, 0].astype(float), "embed", torch.int64),
        (BYTES, "embed", torch.int64),
        (BYTES, "cast_and_embed", torch.int64),
        (BYTES[:, 0].astype(np.int64) + 2**28, "cast_and_embed", torch.int64),
        (BYTES[:, 0] / 8 + 1.7e9, "shift", torch.float64),
    ],
)
def test_model_receives_stored_values_in_the_type_that_it_accepts(x, model, dtype):
    train = create_task(x, model=model).problem.train
    (inputs,), _ = train.batch(np.arange(5))
    assert inputs.dtype == dtype
    assert np.array_equal(inputs, x[train.rows[:5]])


def test_model_that_accepts_images_receives_scaled_pixels():
    train = create_task(BYTES, model="flatten").problem.train
    torch.testing.assert_close(train.batch(np.arange(5))[0][0], torch.from_numpy(BYTES[train.rows[:5], None]) / 255)


def test_float32_model_rejects_feature_that_rounding_erases():
    with pytest.raises(InputError, match=r"column 1 runs from 1700000000 to 1700000059.*Subtract 1700000000"):
        create_task(np.column_stack([LABELS, 1.7e9 + np.arange(60)]), model="flatten")


def test_device_keeps_series_unscaled():
    Path("data").mkdir()
    np.savez("data/series.npz", x=BYTES, y=LABELS % 2)
    (found,) = Inflow(DeviceTaskSettings(shape=[8, 6])).news()
    assert np.array_equal(found.x, BYTES)


@pytest.mark.parametrize(
    ("values", "model", "class_names", "indices"),
    [
        ([1, 2, 3], "three_outputs", "1 2 3", [0, 1, 2]),
        ([30, 50, 100], None, "30 50 100", [0, 1, 2]),
        ([1, 2, 3], "four_outputs", "0 1 2 3", [1, 2, 3]),
        ([0, 1, 3], None, "0 1 2 3", [0, 1, 3]),
    ],
)
def test_integer_labels_map_to_classes(values, model, class_names, indices):
    task = create_task(BYTES[:, 0], np.array(values)[LABELS], model)
    assert task.class_names == class_names.split()
    assert np.array_equal(task.problem.train.groups, np.array(indices)[LABELS[task.problem.train.rows]])


def test_weights_with_an_unused_class_zero_load():
    save_file(create_task(BYTES[:, 0], LABELS + 1, "four_outputs").problem.model.state_dict(), "start.safetensors")
    assert len(create_task(BYTES[:, 0], LABELS + 1, "flatten", weights="start.safetensors").class_names) == 4


@pytest.mark.parametrize("ids", [[1, 2, 3], [17, 205, 4000]])
def test_owner_ids_map_to_nodes_in_sorted_order(ids):
    owner = np.arange(60) // 20
    task = create_task(BYTES[:, 0], arrays={"node": np.array(ids)[owner]}, split="given")
    assert [set(owner[task.problem.train.rows[indices]]) for indices in task.holdings] == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    "values",
    [
        RAMP.astype(np.float32),
        (RAMP * 255).astype(np.float32),
        (RAMP * 255).astype(np.int32),
        (RAMP * 255).astype(np.uint16),
        (RAMP * 65_535).astype(np.uint16),
    ],
)
def test_deep_image_spans_black_to_white(values):
    Image.fromarray(values).save("image.tif")
    assert read_pixels(Path("image.tif"), 4)[0].T.tolist() == [[0, 85, 170, 255]] * 3


@pytest.mark.parametrize(("black", "white"), [(0, 255), (-1, 1), (280, 310), (0, 0.003), (0, 4095)])
def test_deep_images_of_a_data_set_share_one_scale(black, white):
    for name, brightness in {"bright": 1, "dark": 1 / 255}.items():
        Path("data", name).mkdir(parents=True)
        Image.fromarray((black + (white - black) * brightness * RAMP).astype(np.float32)).save(f"data/{name}/1.tif")
    assert read_folders(Path("data"), 4, silent).x[:, 0, :, 0].tolist() == [[0, 85, 170, 255], [0, 0, 1, 1]]


@pytest.mark.parametrize(("values", "message"), [(RAMP - 1, "white level is unknown"), (RAMP * np.nan, "not finite")])
def test_single_float_image_without_a_scale_is_rejected(values, message):
    Image.fromarray(values.astype(np.float32)).save("image.tif")
    with pytest.raises(InputError, match=message):
        read_pixels(Path("image.tif"), 4)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("grey", [0, 255])
def test_symbol_contrasts_with_transparent_background(mode, grey):
    image = Image.new("RGBA", (4, 4), (grey, grey, grey, 0))
    image.putpixel((0, 0), (grey, grey, grey, 255))
    image.convert(mode).save("image.png")
    assert read_pixels(Path("image.png"), 4)[0, :2].tolist() == [[grey] * 3, [255 - grey] * 3]


def test_png_with_zeroed_tail_is_rejected():
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)).save(path := Path("image.png"))
    path.write_bytes(path.read_bytes()[:32_768].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(InputError, match="not an image that can be read"):
        read_pixels(path, 4)


TABLE = """,id,time,speed (m/s),wet,node,split,Label
0,7,2024-01-01T00:00:00Z,1.5,y,car-b,train,stop
1,8,2024-01-01T01:00:01+01:00,2.25,n,car-a,train,go
2,9,2024-01-01 00:00:02,3,y,,test,go
"""


@pytest.mark.parametrize("form", ["csv", "spreadsheet", "parquet"])
def test_table_is_read_as_data_set(form):
    text = "Samples and the class of each\n\n" + TABLE.replace(",", ";").replace(".", ",")
    (path := Path("table.csv")).write_text(text if form == "spreadsheet" else TABLE)
    if form == "parquet":
        query = "SELECT * EXCLUDE (column0) FROM read_csv('table.csv', types = {'wet': 'VARCHAR', 'time': 'VARCHAR'})"
        duckdb.sql(query).write_parquet(str(path := Path("table.parquet")))
    data = read_dataset(str(path), 32, silent)
    assert data.feature_names == ("time", "speed (m/s)", "wet=n", "wet=y")
    assert (data.stored_x - [1_704_067_200, 0, 0, 0]).tolist() == [[0, 1.5, 0, 1], [1, 2.25, 1, 0], [2, 3, 0, 1]]
    assert (data.class_names, data.y.tolist()) == (["go", "stop"], [1, 0, 0])
    assert (data.node.tolist(), data.is_test.tolist()) == ([1, 0, -1], [False, False, True])
    values = fleetlearn.inspect(path).values
    assert (values["kind"], values["samples"], values["input_shape"]) == ("dataset", 3, [4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,wet,kind\n1,y,p\n2,n,q\n", "no header row names a column label"),
        ("a,label,class\n1,0,p\n2,1,q\n", "label and class could each hold"),
        ("a,label\n1,p\n,q\n", "line 3.*a is missing"),
        ("a,label\n1,p\nNaN,q\n", "line 3.*not finite"),
        ("a,label\n1,p\n2,q\n3O,q\n", "line 4.*not a number"),
        ("a,label\n5 km/h,p\n5 km/h,q\n", "line 2.*not a number"),
        ("a,label\n1,stop\n2,go\n3,Stop\n", "line 4.*Spell both alike"),
        ("a,label\n1,0.5\n2,1\n", "whole numbers"),
        ("file,label\na.png,p\nb.png,q\n", "too many for categories"),
        ("a,split,label\n1,train,p\n2,later,q\n", "not a split"),
    ],
)
def test_invalid_table_is_rejected(text, message):
    Path("table.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_dataset("table.csv", 32, silent)


@pytest.mark.parametrize("title", ["class", "label"])
def test_trace_with_label_column_is_inspected_as_trace(title):
    Path("trace.csv").write_text(f"id,time,x,y,{title}\na,0,1000,0,car\na,1,1010,0,car\n")
    assert fleetlearn.inspect("trace.csv").values["vehicles"] == 1
