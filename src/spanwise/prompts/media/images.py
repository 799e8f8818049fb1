"""Opens images, and converts them to RGB as an image viewer would show them."""

import contextlib
import hashlib
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.media.sources import Sources
from spanwise.utils import checks
from spanwise.utils.lazy_imports import is_tensor

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MAX_PIXELS = 1 << 26
MAX_SIDE = 65535  # JPEG's own limit. Resizing takes memory by the length of a side, however thin the image
MAX_BYTES = 256 << 20
STRIP_PIXELS = 1 << 19  # converted at a time
BYTES_PER_PIXEL = {"JPEG": 10, "MPO": 10, "WEBP": 16}
"""The peak memory while decoding, by format. The default is 12: four each for the stored, RGB and rotated copies."""
BACKGROUND = "white"
TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""The transposition for each EXIF orientation. Pillow's `exif_transpose` is not used, as it fails on a mistyped tag."""

_CALLERS_FILES = threading.Lock()  # several requests may share one image, and so its file position


@dataclass(frozen=True)
class ImageOpener:
    sources: Sources

    def open(self, source: Any) -> Image.Image:
        """Opens a URL, bytes, array or Pillow image. It reads only the header, and checks the size before decoding."""
        if isinstance(source, str):
            source = self.sources.read(source, MAX_BYTES, "image_url")
        if isinstance(source, bytes | bytearray):
            try:
                source = Image.open(io.BytesIO(source), formats=FORMATS)
            except UnidentifiedImageError:
                raise checks.refusal(
                    "image", "The image is damaged, or is in an unknown format", f"send one of {', '.join(FORMATS)}"
                ) from None
            except Exception as error:
                raise _damaged(error) from None
        elif isinstance(source, np.ndarray):
            source = _from_array(source)
        elif is_tensor(source) and not source.is_sparse:
            source = _from_array(source.cpu().numpy())
        elif isinstance(source, ImageFile):
            source = _reopened(source)
        if not isinstance(source, Image.Image):
            raise checks.invalid("image", "a Pillow image, an array of bytes, a file's bytes or a URL", type(source))
        if not 0 < source.width * source.height <= MAX_PIXELS or max(source.size) > MAX_SIDE:
            expected = f"from 1 to {MAX_PIXELS}, and at most {MAX_SIDE} on a side"
            message = f"The image has {source.width} × {source.height} pixels: send one with {expected}."
            raise InvalidInputError(message, "image")
        return source


def decoding_bytes(image: Image.Image) -> int:
    """Estimates the peak memory of decoding an image."""
    return image.width * image.height * BYTES_PER_PIXEL.get(image.format or "", 12)


def as_shown(image: Image.Image) -> Image.Image:
    """Decodes an image's first frame: upright, in 8-bit RGB, and over white. The caller's image is not changed."""
    try:
        flat = _flattened(image)
    except Exception as error:  # each decoder has errors of its own
        raise _damaged(error) from None
    with contextlib.suppress(Exception):  # a viewer shows an image whose EXIF is damaged, too
        return flat.transpose(TRANSPOSITIONS[image.getexif()[ExifTags.Base.Orientation]])
    return flat


def content_digest(image: Image.Image) -> bytes:
    content = hashlib.sha256(repr(image.size).encode())
    for _, strip in _strips(image):
        content.update(strip.tobytes())
    return content.digest()


def _reopened(image: ImageFile) -> Image.Image:
    """Opens a second copy of a caller's unloaded image, because Pillow keeps the pixels in the object that decodes."""
    with contextlib.suppress(Exception):
        if image.tile and image.fp:
            with _CALLERS_FILES:
                image.fp.seek(0)
                other = Image.open(io.BytesIO(image.fp.read(MAX_BYTES)))
                is_whole = not image.fp.read(1)
            if is_whole and other.tile == image.tile and other.mode == image.mode:
                other.info = image.info.copy()
                return other
    return image


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Cuts an image into horizontal strips, and yields each with the index of its first row."""
    rows = max(1, STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _flattened(image: Image.Image) -> Image.Image:
    image.load()
    if image.mode == "RGB" and not image.has_transparency_data:
        return image
    flat, tags = Image.new("RGB", image.size, None), getattr(image, "tag_v2", {})
    white = _white(image, tags) if image.mode.startswith(("I", "F")) else None
    for top, strip in _strips(image):
        flat.paste(over_background(strip) if white is None else _scaled_to_rgb(strip, white, tags), (0, top))
    return flat


def over_background(image: Image.Image, background: str | tuple[int, ...] = BACKGROUND) -> Image.Image:
    """Converts an image to RGB, in which `background` shows where it was transparent."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    coloured = image.convert("LA").convert("RGBA") if image.mode == "La" else image.convert("RGBA")
    if image.mode == "RGB" and np.max(key := image.info["transparency"]) > 255:  # a 16-bit key, on 8-bit pixels
        coloured.putalpha(Image.fromarray((np.asarray(image) != np.array(key) >> 8).any(2)).convert("L"))
    return Image.alpha_composite(Image.new("RGBA", image.size, background), coloured).convert("RGB")


def _white(image: Image.Image, tags: Any) -> int:
    """The pixel value that means white, in a greyscale image of more than 8 bits."""
    if image.mode.startswith("I;16"):
        return int(2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1)
    # The file does not declare its range, so take the usual one that holds the values.
    top = max(np.nan_to_num(np.asarray(strip, np.float32)).max() for _, strip in _strips(image))
    return 1 if image.mode == "F" and top < 2 else 255 if top < 256 else 65535


def _scaled_to_rgb(image: Image.Image, white: int, tags: Any) -> Image.Image:
    """Scales a greyscale image of more than 8 bits down to RGB. Pillow's `convert` would clip it at 255."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    grey = np.rint(values.clip(0, white) * (255 / white))
    grey = 255 - grey if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else grey  # white is zero
    grey[values == image.info.get("transparency", np.nan)] = 255
    return Image.fromarray(grey.astype(np.uint8)).convert("RGB")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in (3, 4) and array.shape[0] in (3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise checks.invalid("image", "uint8 of shape [height, width, 3]", (str(array.dtype), array.shape))
    return Image.fromarray(array)


def _damaged(error: Exception) -> InvalidInputError:
    return checks.refusal(
        "image",
        f"The image is cut off, damaged or too large ({str(error)[:150]})",
        "save it again, or send a smaller one",
    )
