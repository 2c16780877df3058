"""A device's own samples, from the files that appear in its data folder."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError, suggestion
from fleetlearn.files import visible
from fleetlearn.live.device.store import digests_of
from fleetlearn.live.settings import DeviceTaskSettings
from fleetlearn.tasks.classify.dataset import HELD_OUT_SHARE
from fleetlearn.tasks.classify.folders import images_in, read_pixels, tracks_of
from fleetlearn.tasks.classify.npz import as_columns, as_inputs, load_arrays

_IMAGES_AT_ONCE = 256

log = logging.getLogger(__name__)


class Found(NamedTuple):
    x: Array
    y: Array
    is_held_out: Array
    """It follows from the sample or its track, so a restart never trains on what was held out before."""


class Inflow:
    def __init__(self, settings: DeviceTaskSettings) -> None:
        self.files_refused = 0
        self._settings, self._folder = settings, Path(settings.data)
        self._labels = {name: label for label, name in enumerate(settings.classes)}
        self._seen: dict[Path, tuple[int, int]] = {}

    def news(self) -> Iterator[Found]:
        """From files that are new or have changed, oldest first. One that is refused is tried when it next changes."""
        earlier, self._seen = self._seen, self._listing()
        changed = [path for path, stamp in self._seen.items() if earlier.get(path) != stamp]
        tracks = self._tracks() if changed else {}
        images: list[Found] = []
        for path in sorted(changed, key=self._seen.__getitem__):
            try:
                if path.parent == self._folder:
                    yield self._arrays(path)
                else:
                    images.append(self._image(path, tracks[path]))
            except Exception as error:  # decoders raise many types for a damaged file, such as SyntaxError for a PNG
                self.files_refused += 1
                log.warning("Left out: %s", error if isinstance(error, InputError) else f"{path}: {error!r}")
            if len(images) == _IMAGES_AT_ONCE:
                yield Found(*map(np.concatenate, zip(*images, strict=True)))
                images = []
        if images:
            yield Found(*map(np.concatenate, zip(*images, strict=True)))

    def _listing(self) -> dict[Path, tuple[int, int]]:
        stamps = {}
        try:
            for entry in visible(self._folder):
                for path in images_in(entry) if entry.is_dir() else [entry] * (entry.suffix.lower() == ".npz"):
                    with suppress(FileNotFoundError):
                        stamps[path] = (status := path.stat()).st_mtime_ns, status.st_size
        except OSError:  # the application may be moving folders about
            return self._seen
        return stamps

    def _tracks(self) -> dict[Path, Path]:
        by_class: dict[str, list[Path]] = {}
        for path in self._seen:
            by_class.setdefault(self._class_of(path), []).append(path)
        return {path: track for paths in by_class.values() for path, track in zip(paths, tracks_of(paths), strict=True)}

    def _class_of(self, path: Path) -> str:
        return path.parts[len(self._folder.parts)]

    def _arrays(self, path: Path) -> Found:
        arrays = load_arrays(path)
        x = self._fitted(path, as_inputs(path, arrays.pop("x"), may_be_images=len(self._settings.shape) == 3))
        arrays = as_columns(path, arrays, len(x))
        names, places = np.unique(arrays["y"], return_inverse=True)
        y = np.array([self._label(path, name) for name in names.tolist()], np.int64)[places]
        if "split" in arrays:
            return Found(x, y, arrays["split"] == 1)
        keys = digests_of(x, y)
        for row, track in enumerate(arrays["track"].tolist() if "track" in arrays else ()):
            if isinstance(track, str | bytes) or track >= 0:
                keys[row] = f"{y[row]}/{track}".encode()
        return Found(x, y, np.array(list(map(_is_held_out, keys))))

    def _image(self, path: Path, track: Path) -> Found:
        label = self._label(path, self._class_of(path))
        x = self._fitted(path, read_pixels(path, min(self._settings.shape[0], 1024))[None])
        with Image.open(path) as image:
            image.verify()  # decoding skips a PNG's checksums, so a zero-filled tail can give wrong pixels
        return Found(x, np.array([label]), np.array([_is_held_out(f"{label}/{track.name}".encode())]))

    def _fitted(self, path: Path, x: Array) -> Array:
        shape, pixels = tuple(self._settings.shape), self._settings.pixels
        if x.shape[1:] not in (shape, (*shape, 1)):
            raise InputError(f"{path}: a sample has the shape {list(x.shape[1:])}. Give it task.shape, {list(shape)}.")
        if pixels != (x.dtype == np.uint8):
            x = (255 * x).round().clip(0, 255).astype(np.uint8) if pixels else x / np.float32(255)
        return x.reshape(-1, *shape)

    def _label(self, path: Path, value: object) -> int:
        name = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if isinstance(value, int | float) and value % 1 == 0:
            name = str(int(value))
            if name not in self._labels and 0 <= value < len(self._labels):
                return int(value)
        if name not in self._labels:
            raise InputError(f"{path}: {name} is not among task.classes. {suggestion(name, list(self._labels)[:50])}")
        return self._labels[name]


def _is_held_out(key: bytes) -> bool:
    return zlib.crc32(key) % 1000 < 1000 * HELD_OUT_SHARE
