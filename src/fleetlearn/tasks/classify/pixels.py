"""Decoding an image file to 8-bit RGB."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fleetlearn.arrays import Array
from fleetlearn.errors import InputError

MAX_UNIT_PIXEL = 1.5
"""Resizing can leave pixels that were in [0, 1] a little above 1."""
_MIN_RANGE_FRACTION, _MIN_LIGHT_PIXEL = 1 / 8, 192
# Read strictly, the LF that ends such a header is the first pixel's red, and every colour shifts by one.
_CRLF_HEADER = re.compile(rb"\A(P[56]\r\n(?:#[^\n]*\n)*\d+\s+\d+\r\n\d+)\r\n")


class DeepImage(NamedTuple):
    """A greyscale image of more than 8 bits a pixel, whose white level the file does not state."""

    values: Array
    """`size x size`, as float32."""
    minimum: float
    maximum: float
    is_float: bool


def decode_image(path: Path, size: int) -> Array | DeepImage:
    """Return `size x size x 3` uint8 pixels, or a `DeepImage`."""
    try:
        with Image.open(io.BytesIO(_CRLF_HEADER.sub(rb"\1\n", path.read_bytes()))) as file:
            image = ImageOps.exif_transpose(file)
            if not image.mode.startswith(("I", "F")):
                return np.asarray(_convert_to_rgb(image).resize((size, size), Image.Resampling.BILINEAR))
            values = np.asarray(image, np.float32)
    except Exception as error:  # Pillow's decoders also raise SyntaxError, EOFError, struct.error and others.
        raise InputError(f"{path} is not an image that can be read. Repair or remove it.") from error
    if not np.isfinite(values).all():
        raise InputError(f"{path} has pixels that are not finite. Fill in their values, or remove it.")
    resized = np.asarray(Image.fromarray(values).resize((size, size), Image.Resampling.BILINEAR))
    return DeepImage(resized, float(values.min()), float(values.max()), image.mode == "F")


def find_levels(images: list[DeepImage]) -> tuple[float, float]:
    """Return black and white for a data set's images: the standard levels, unless those would clip or flatten them."""
    minimum, maximum = min(image.minimum for image in images), max(image.maximum for image in images)
    white = _find_standard_white(minimum, maximum, images[0].is_float)
    if white and (maximum - minimum >= _MIN_RANGE_FRACTION * white or minimum == maximum):
        return 0, white
    return minimum, maximum if maximum > minimum else minimum + 1


def scale_pixels(image: DeepImage, black: float, white: float) -> Array:
    grey = (255 * (image.values - black) / (white - black)).round().clip(0, 255).astype(np.uint8)
    return np.repeat(grey[..., None], 3, 2)


def scale_single_image(path: Path, image: DeepImage) -> Array:
    """Scale an image that is read without the rest of its data set, which only standard levels do consistently."""
    white = _find_standard_white(image.minimum, image.maximum, image.is_float)
    if not white or (image.is_float and white > 1 and image.maximum < _MIN_RANGE_FRACTION * white):
        raise InputError(
            f"{path} has pixels from {image.minimum:g} to {image.maximum:g}, so its white level is unknown. "
            "Scale all images alike to [0, 1]."
        )
    return scale_pixels(image, 0, white)


def _find_standard_white(minimum: float, maximum: float, is_float: bool) -> float | None:
    if minimum < 0:
        return None
    if is_float and maximum <= MAX_UNIT_PIXEL:
        return 1
    return next((white for white in (255, 65_535) if maximum <= white), None)


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Transparent pixels become white, or black if all that is visible is nearly white."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    pixels = np.asarray(rgba := image.convert("RGBA"))
    visible = pixels[pixels[..., 3] > pixels[..., 3].max() // 2, :3]
    is_light = visible.size > 0 and visible.min() >= _MIN_LIGHT_PIXEL
    return Image.alpha_composite(Image.new("RGBA", rgba.size, "black" if is_light else "white"), rgba).convert("RGB")
