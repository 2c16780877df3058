"""Reading a data set from a `.npz` file."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.tasks.classify.dataset import MAX_CLASSES, Dataset, hold_out
from fleetlearn.tasks.classify.pixels import MAX_UNIT_PIXEL
from fleetlearn.tasks.task import MAX_DATA_BYTES

_NAMES = ("x", "y", "split", "node", "track")
_CHANNELS = (1, 3, 4)


def read_npz(path: Path) -> Dataset:
    arrays = load_arrays(path)
    return create_dataset(path, arrays.pop("x"), arrays)


def create_dataset(path: Path, stored_x: Array, arrays: dict[str, Array]) -> Dataset:
    """`arrays` has `y`, and may have `split`, `node` and `track`."""
    x = as_inputs(path, stored_x)
    arrays = as_columns(path, arrays, len(x))
    y, class_names = _labels(path, arrays["y"])

    track = np.arange(len(x))
    if "track" in arrays:
        given = arrays["track"]
        has_one = given >= 0 if given.dtype.kind in "if" else np.ones(len(x), bool)
        number = np.unique(given, return_inverse=True)[1]
        # Track numbers often restart in each class.
        track = np.where(has_one, len(x) + number * (y.max() + 1) + y, track)
    node = arrays.get("node")
    if node is not None:
        node = (
            np.unique(node, return_inverse=True)[1] if node.dtype.kind in "US" else _whole_numbers(path, "node", node)
        )
    is_test = _split(path, arrays["split"]) if "split" in arrays else hold_out(y, track)
    label_values = None if arrays["y"].dtype.kind in "US" else np.array(class_names).astype(np.int64)
    stored = np.ascontiguousarray(stored_x) if stored_x.ndim < 4 else None
    return Dataset(x, y, class_names, is_test, track, node, stored, label_values)


def load_arrays(path: Path) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_DATA_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_DATA_BYTES // 10**9} GB. Use fewer samples.")
        with np.load(path, allow_pickle=False) as file:
            held = list(file)
            arrays = {name.lower(): np.asarray(file[name]) for name in held if name.lower() in _NAMES}
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        raise InputError(f"{path} is not an intact .npz file. Save it with numpy.savez(path, x=..., y=...).") from error
    except ValueError as error:
        raise InputError(
            f"{path} holds arrays that are not plain numbers or strings ({error}). Convert them with astype."
        ) from error
    if not {"x", "y"} <= set(arrays):
        raise InputError(f"{path} holds {', '.join(held) or 'nothing'}. Name the samples x and their labels y.")
    return arrays


def as_inputs(path: Path, x: Array, may_be_images: bool = True) -> Array:
    """Return `x` as float32, or as `N x H x W x C` pixels if its shape and range are those of images."""
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or not x.size:
        raise InputError(f"{path}: x is {x.dtype} of shape {x.shape}. Give numbers, as N x features or N x H x W x C.")
    is_image = may_be_images and x.ndim > 2
    if x.dtype != np.uint8 or not is_image:
        white = 65_535 if x.dtype == np.uint16 and x.max() > 255 else 255
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        if len(bad := np.flatnonzero(~np.isfinite(x.reshape(len(x), -1)).all(1))):
            raise InputError(f"{path}: sample {bad[0]} of x is not finite. Remove it or fill in its values.")
        is_image = is_image and x.min() >= 0 and x.max() <= white
        if is_image and x.max() > MAX_UNIT_PIXEL:  # pixels, saved in a wider type
            x = x.astype(np.uint8) if white == 255 and (x == x.round()).all() else x / white
    if x.ndim == 3 and is_image:
        x = x[..., None]
    if x.ndim == 4 and x.shape[1] in _CHANNELS and x.shape[3] not in _CHANNELS:
        x = x.transpose(0, 2, 3, 1)
    return np.ascontiguousarray(x)


def as_columns(path: Path, arrays: dict[str, Array], count: int) -> dict[str, Array]:
    """The arrays beside x, each with one value for each sample."""
    if arrays["y"].ndim == 2 and arrays["y"].shape[1] > 1 and _is_one_hot(arrays["y"]):
        arrays = arrays | {"y": arrays["y"].argmax(1)}
    for name, column in arrays.items():
        if column.shape not in ((count,), (count, 1)):
            raise InputError(
                f"{path}: {name} has the shape {column.shape}. Give one value for each of the {count} samples in x."
            )
    return {name: column.reshape(-1) for name, column in arrays.items()}


def _is_one_hot(y: Array) -> bool:
    return y.dtype.kind in "buif" and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _labels(path: Path, y: Array) -> tuple[Array, list[str]]:
    """Integer labels that start at 0 are the class indices. Any others are numbered in sorted order."""
    if y.dtype.kind not in "US":
        y = _whole_numbers(path, "y", y)
    names, numbers = np.unique(y, return_inverse=True)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(f"{path}: y has {len(names)} different labels. Give from 2 to {MAX_CLASSES:,} classes.")
    if y.dtype.kind == "i" and y.min() == 0 and y.max() < MAX_CLASSES:
        names, numbers = np.arange(y.max() + 1), y
    return numbers, names.astype(str).tolist()


def _whole_numbers(path: Path, name: str, column: Array) -> Array:
    if column.dtype.kind not in "buif" or not (np.isfinite(column) & (column == np.round(column * 1))).all():
        raise InputError(f"{path}: {name} must hold whole numbers.")
    return column.astype(np.int64)


def _split(path: Path, split: Array) -> Array:
    if split.dtype.kind not in "buif" or set(np.unique(split).tolist()) != {0, 1}:
        raise InputError(f"{path}: split must be 0 for some samples (train) and 1 for the rest (test).")
    return np.asarray(split == 1)
