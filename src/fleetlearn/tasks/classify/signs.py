"""Drawn speed-limit signs and house numbers: small image sets that need no download."""

import numpy as np
import PIL
from PIL import Image, ImageDraw, ImageFont

from fleetlearn.arrays import Array
from fleetlearn.cache import cached
from fleetlearn.tasks.classify.dataset import Dataset

_LIMITS = range(10, 130, 10)
_EACH, _TEST_EACH = 600, 100
_SIDE, _DRAWN = 32, 64


def drawn_signs() -> Dataset:
    return _drawn(list(map(_face, _LIMITS)), [f"{limit} km/h" for limit in _LIMITS])


def drawn_house_numbers() -> Dataset:
    return _drawn(list(map(_plate, range(10))), list(map(str, range(10))))


def _drawn(faces: list[Image.Image], names: list[str]) -> Dataset:
    """The same on every call. Images differ in place, size, tilt, light, background and noise."""
    y = np.tile(np.arange(len(faces)), _EACH)
    x = cached("drawn", [names, PIL.__version__], lambda: {"x": _photographed(faces, y)})["x"]
    numbers = np.arange(len(y))
    return Dataset(x, y, names, numbers < _TEST_EACH * len(faces), numbers)


def _photographed(faces: list[Image.Image], y: Array) -> Array:
    random = np.random.default_rng(0)
    seen = np.stack([_seen(faces[label], random) for label in y]).astype(np.float32)
    sign, cover = seen[..., :3], seen[..., 3:] / 255
    background, light = random.uniform(30, 200, (len(y), 1, 1, 3)), random.uniform(0.5, 1, (len(y), 1, 1, 1))
    pixels = light * (cover * sign + (1 - cover) * background) + 6 * random.standard_normal(sign.shape, np.float32)
    return np.asarray(pixels.clip(0, 255), np.uint8)


def _face(limit: int) -> Image.Image:
    face = Image.new("RGBA", (_DRAWN, _DRAWN))
    pen = ImageDraw.Draw(face)
    pen.ellipse((4, 4, _DRAWN - 5, _DRAWN - 5), "white", "red", 6)
    font = ImageFont.load_default(28 if limit < 100 else 22)
    pen.text((_DRAWN / 2, _DRAWN / 2), str(limit), "black", font, "mm", stroke_width=0.5)
    return face


def _plate(digit: int) -> Image.Image:
    plate = Image.new("RGBA", (_DRAWN, _DRAWN))
    pen = ImageDraw.Draw(plate)
    pen.rounded_rectangle((12, 6, _DRAWN - 13, _DRAWN - 7), 4, "navy")
    pen.text((_DRAWN / 2, _DRAWN / 2), str(digit), "white", ImageFont.load_default(30), "mm")
    return plate


def _seen(face: Image.Image, random: np.random.Generator) -> Array:
    left, top, right, bottom = random.uniform(0, 6, 4).tolist()
    tilted = face.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR)
    box = left, top, _DRAWN - right, _DRAWN - bottom
    return np.asarray(tilted.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, box))
