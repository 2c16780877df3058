"""Looking into a data set for classification."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fleetlearn.inspection import pictures
from fleetlearn.inspection.findings import Findings
from fleetlearn.progress import Progress
from fleetlearn.tasks.classify.dataset import Dataset
from fleetlearn.tasks.classify.task import read_dataset
from fleetlearn.tasks.settings import TaskSettings

_SHOWN_CLASSES, _SHOWN_EACH, _SHOWN_PIXELS = 12, 8, 48
_SHOWN_FEATURES = 20


def inspect_data_set(path: Path, progress: Progress) -> Findings:
    data = read_dataset(str(path.absolute()), TaskSettings().image_size, progress)
    counts, held_out = np.bincount(data.y, minlength=data.classes), int(data.is_test.sum())
    owners = 0 if data.node is None else len(np.unique(data.node[data.node >= 0]))
    tracks = len(np.unique(data.track))
    values = {
        "kind": "dataset",
        "samples": len(data.y),
        "test_samples": held_out,
        "classes": data.classes,
        "class_counts": dict(zip(data.class_names, counts.tolist(), strict=True)),
        "input_shape": list(data.input_shape),
        "tracks": tracks,
        "owners": owners,
    }
    rows = {
        "data set": "a folder of images" if path.is_dir() else "a table" if data.feature_names else "NumPy arrays",
        "samples": f"{len(data.y):,}, of which {held_out:,} are held out",
        "classes": f"{data.classes:,}, the smallest of {counts.min():,} samples and the largest of {counts.max():,}",
        "a model's input": " x ".join(map(str, data.input_shape)),
    }
    if names := data.feature_names:
        values["features"] = list(names)
        rows["features"] = ", ".join(names[:_SHOWN_FEATURES]) + ", ..." * (len(names) > _SHOWN_FEATURES)
    if data.x.ndim == 4 and data.stored_x is not None:
        rows["a model's input"] += f", or {' x '.join(map(str, data.stored_x.shape[1:]))} if it takes series"
    if tracks < len(data.y):
        rows["tracks"] = f"{tracks:,}, whose samples are never parted"
    if owners:
        rows["owners"] = f'{owners:,} nodes, for task.split = "given"'
    charts = [pictures.bars("Samples of each class", data.class_names, counts, ("class", "samples"))]
    if data.x.ndim == 4:
        charts.append(_examples(data))
    return Findings(values, rows, [], charts)


def _examples(data: Dataset) -> dict[str, Any]:
    labels = np.unique(data.y)[:_SHOWN_CLASSES]
    sheet = Image.new("RGB", (len(labels) * _SHOWN_PIXELS, _SHOWN_EACH * _SHOWN_PIXELS), "white")
    for column, label in enumerate(labels):
        own = np.flatnonzero(data.y == label)
        for row, sample in enumerate(own[:: max(1, len(own) // _SHOWN_EACH)][:_SHOWN_EACH]):
            pixels = data.x[sample][..., [0, 1, 2] if data.x.shape[3] > 2 else [0, 0, 0]]
            if pixels.dtype != np.uint8:
                pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
            small = Image.fromarray(pixels).resize((_SHOWN_PIXELS - 2,) * 2)
            sheet.paste(small, (column * _SHOWN_PIXELS, row * _SHOWN_PIXELS))
    sheet.save(png := io.BytesIO(), "PNG")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return pictures.photograph("Examples", source, f"A column for each of the first {len(labels)} classes.")
