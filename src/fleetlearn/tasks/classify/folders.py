"""Reading a data set from a folder of class folders."""

import logging
import re
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.files import visible
from fleetlearn.progress import Progress
from fleetlearn.tasks.classify.dataset import Dataset, hold_out
from fleetlearn.tasks.classify.pixels import DeepImage, decode_image, find_levels, scale_pixels, scale_single_image
from fleetlearn.tasks.task import MAX_DATA_BYTES

_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_TEST_WORDS = ("test", "val")
_FRAME = re.compile(r"(.+)_\d+")

log = logging.getLogger(__name__)


def read_folders(folder: Path, size: int, progress: Progress) -> Dataset:
    """Images as `<class>/<file>`, or as `train/<class>/<file>` beside `test/<class>/<file>`."""
    train, test = _train_and_test(folder)
    train_files = _files_by_class(train)
    test_files = _files_by_class(test) if test else {}
    if len(train_files) < 2:
        raise InputError(
            f"{folder} has images in {len(train_files)} folders. Give one folder of images for each class."
        )
    if test and (not test_files or test_files.keys() - train_files.keys()):
        raise InputError(f"{test} must hold class folders that are named as those of the training images are.")

    labels = {name: label for label, name in enumerate(train_files)}
    files = [
        (path, labels[name], f"{name}/{track}", is_test)
        for is_test, by_class in enumerate((train_files, test_files))
        for name, paths in by_class.items()
        for path, track in zip(paths, tracks_of(paths), strict=True)
    ]
    if len(files) * size * size * 3 > MAX_DATA_BYTES:
        raise InputError(f"{folder} would take more than {MAX_DATA_BYTES // 10**9} GB. Lower task.image_size.")
    x = np.empty((len(files), size, size, 3), np.uint8)
    deep_images: dict[bool, dict[int, DeepImage]] = {}
    for index, (path, *_) in enumerate(files):
        if isinstance(image := decode_image(path, size), DeepImage):
            deep_images.setdefault(image.is_float, {})[index] = image
        else:
            x[index] = image
        progress(f"reading {folder.name}", (index + 1) / len(files))
    for images in deep_images.values():
        levels = find_levels(list(images.values()))
        for index, deep_image in images.items():
            x[index] = scale_pixels(deep_image, *levels)
    _, y, track, held = (np.array(column) for column in zip(*files, strict=True))
    track = np.unique(track, return_inverse=True)[1]
    return Dataset(x, y, list(labels), held == 1 if test else hold_out(y, track), track)


def _train_and_test(folder: Path) -> tuple[Path, Path | None]:
    """A folder such as `train` is a part of the data set if it holds folders; one that holds images is a class."""
    parts = {
        path: {inner.name for inner in visible(path) if inner.is_dir()} for path in visible(folder) if path.is_dir()
    }
    train = next((path for path, inner in parts.items() if "train" in path.name.lower() and len(inner) > 1), None)
    if train is None:
        return folder, None
    others = [path for path in parts if path != train]
    named = [path for word in _TEST_WORDS for path in others if word in path.name.lower()]
    if not named and any(parts[path] == parts[train] for path in others):
        raise InputError(f"{folder}: {train.name} looks like training data. Name the folder of test images test.")
    return (train, next(iter(named), None)) if named or not others else (folder, None)


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    by_class = {path.name: images_in(path) for path in visible(folder) if path.is_dir()}
    if empty := [name for name, paths in by_class.items() if not paths]:
        log.warning("%s: left out %s, for lack of %s files.", folder, ", ".join(empty), " ".join(sorted(_SUFFIXES)))
    return {name: paths for name, paths in by_class.items() if paths}


def images_in(folder: Path) -> list[Path]:
    return [
        image
        for path in visible(folder)
        for image in (images_in(path) if path.is_dir() else [path] if path.suffix.lower() in _SUFFIXES else [])
    ]


def tracks_of(paths: list[Path]) -> list[Path]:
    """Files named `<track>_<frame>` are frames of one object, if the class has at least three such tracks."""
    tracks = [path.parent / match[1] if (match := _FRAME.fullmatch(path.stem)) else path for path in paths]
    return tracks if len(set(tracks)) >= 3 else paths


def read_pixels(path: Path, size: int) -> Array:
    """Return one image as `size x size x 3` uint8 pixels."""
    image = decode_image(path, size)
    return scale_single_image(path, image) if isinstance(image, DeepImage) else image
