"""Opens images as a viewer shows them."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from spanwise.core import checks
from spanwise.core.errors import InvalidInputError
from spanwise.prompts import sources

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
MOST_PIXELS = 1 << 26
MOST_BYTES = 256 << 20
BACKGROUND = "white"


@dataclass(frozen=True)
class ImageOpener:
    local_path: str
    domains: list[str]

    def open(self, source: Any) -> Image.Image:
        """Reads a file's header only, so that its size is checked before it is decoded."""
        if isinstance(source, str):
            source = self._read(source)
        if isinstance(source, bytes | bytearray):
            try:
                source = Image.open(io.BytesIO(source), formats=FORMATS)
            except UnidentifiedImageError:
                raise InvalidInputError(f"The image is damaged, or is none of {', '.join(FORMATS)}.", "image") from None
            except Exception as error:
                raise _damaged(error) from None
        elif isinstance(source, np.ndarray | Tensor):
            source = _from_array(source.cpu().numpy() if isinstance(source, Tensor) else source)
        if not isinstance(source, Image.Image):
            raise checks.invalid("image", "a Pillow image, an array of bytes, a file's bytes or a URL", type(source))
        if not 0 < source.width * source.height <= MOST_PIXELS:
            message = f"The image has {source.width} × {source.height} pixels: send one with from 1 to {MOST_PIXELS}."
            raise InvalidInputError(message, "image")
        return source

    def _read(self, url: str) -> bytes:
        if url.startswith("data:"):
            head, _, content = url.partition(",")
            try:
                if not head.endswith(";base64"):
                    raise ValueError("it is not marked ;base64")
                return base64.b64decode(content)
            except ValueError as error:
                raise InvalidInputError(f"image_url is not a valid data URL: {error}.", "image_url") from None
        if url.startswith("file://"):
            path = sources.confined(url, self.local_path, "--allowed-local-media-path", "image_url")
            return sources.read_file(path, MOST_BYTES, "image_url")
        if not url.lower().startswith(("http://", "https://")):
            raise checks.invalid("image_url", "a data:, http:, https: or file: URL", url)
        return sources.fetch_blocking(url, self.domains, MOST_BYTES, "image_url")


def as_shown(image: Image.Image) -> Image.Image:
    """Its first frame: upright, in 8-bit RGB, and laid over white. The caller's image is left as it is."""
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(("I", "F")):  # converting would clip these at 255
            return _narrowed(image)
        if not image.has_transparency_data:
            return image.convert("RGB")
        coloured = image.convert("LA").convert("RGBA") if image.mode == "La" else image.convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", image.size, BACKGROUND), coloured).convert("RGB")
    except Exception as error:  # each decoder has errors of its own
        raise _damaged(error) from None


def _narrowed(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = (
        65535
        if image.mode.startswith("I;16") or values.max() > 255
        else 1
        if image.mode == "F" and values.max() <= 1
        else 255
    )
    grey = np.where(
        values == image.info.get("transparency", np.nan), 255, np.rint(values.clip(0, white) * (255 / white))
    )
    return Image.fromarray(grey.astype(np.uint8)).convert("RGB")


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in (3, 4) and array.shape[0] in (3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise checks.invalid("image", "uint8 of shape [height, width, 3]", (str(array.dtype), array.shape))
    return Image.fromarray(array)


def _damaged(error: Exception) -> InvalidInputError:
    return InvalidInputError(f"The image is cut off, damaged or too large ({str(error)[:150]}).", "image")
