"""vLLM's helpers for the images that a script puts in its own prompts."""

import base64
import io
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps

from spanwise.core.errors import unsupported
from spanwise.prompts.media.images import over_background

FETCH_SECONDS = 120
SAMPLES_URL = "https://vllm-public-assets.s3.us-west-2.amazonaws.com/vision_model_images"


@dataclass(frozen=True)
class ImageAsset:
    """One of the sample pictures that vLLM publishes. It is downloaded whenever it is read."""

    name: str

    @property
    def pil_image(self) -> Image.Image:
        return fetch_image(f"{SAMPLES_URL}/{urllib.parse.quote(self.name)}.jpg")


class VideoAsset:
    """Refuses to be built. It exists because scripts that take either images or video import it as they load."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise unsupported("VideoAsset", "send a video's frames as images")


def fetch_image(image_url: str) -> Image.Image:
    """Reads an http:, https:, data: or file: URL. It is the script's own, so `allowed_media_domains` does not apply."""
    with urllib.request.urlopen(image_url, timeout=FETCH_SECONDS) as reply:
        return convert_image_mode(ImageOps.exif_transpose(Image.open(io.BytesIO(reply.read()))), "RGB")


def convert_image_mode(
    image: Image.Image, to_mode: str, background_color: tuple[int, int, int] = (255, 255, 255)
) -> Image.Image:
    """Converts an image to a Pillow mode. In RGB, `background_color` shows where it was transparent."""
    return over_background(image, tuple(background_color)) if to_mode == "RGB" else image.convert(to_mode)


def encode_image_base64(image: Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG") -> str:
    convert_image_mode(image, image_mode or image.mode).save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()


def encode_image_url(image: Image.Image, *, image_mode: str | None = "RGB", format: str = "PNG") -> str:
    return f"data:image/{format.lower()};base64,{encode_image_base64(image, image_mode=image_mode, format=format)}"
