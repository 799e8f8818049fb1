"""Puts images where a prompt's placeholders stand, as spans for a model's tower to fill."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from PIL.Image import Image

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Encoded, Span, Tile, Tokens
from spanwise.lora.adapter import Adapter
from spanwise.models.vision.tower import Grid, ImageFormat
from spanwise.options import EngineArgs
from spanwise.prompts.media import embeddings
from spanwise.prompts.media.images import ImageOpener, as_shown, content_digest, decoding_bytes
from spanwise.prompts.media.sources import Sources
from spanwise.utils import checks, preparation

KEPT_BYTES = 256 << 20

Pixels = list[NDArray[np.uint8]]


class ImageProcessor:
    """Remembers an image's tiles by its content, so the tower sees it once. A prompt keeps its own alive.

    Under a budget, a request waits for room before its images are decoded, and then holds their pixels. `LLM` checks a
    whole batch before it runs any, so it keeps only the latest pixels, and decodes the rest again when they are due.
    """

    def __init__(
        self, images: ImageFormat, args: EngineArgs, width: int, encode: Callable[[str], list[int]], sources: Sources
    ) -> None:
        self._format, self._width, self._encode = images.configured(args.mm_processor_kwargs or {}), width, encode
        self.placeholder = images.placeholder
        self._opener = ImageOpener(sources)
        self._takes_rows = args.enable_mm_embeds
        limit = (args.limit_mm_per_prompt or {}).get("image", images.max_images)
        limit = checks.integer("limit_mm_per_prompt", limit.get("count") if isinstance(limit, Mapping) else limit, 0)
        self._most = min(limit, 1) if images.max_images == 1 else limit
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        rows_bytes = 4 * self._format.rows_per_tile * self._width
        self._known: LRUCache[Any, list[Tile]] = LRUCache(
            KEPT_BYTES, lambda tiles: min(KEPT_BYTES, sum(max(rows_bytes, tile.input_bytes) for tile in tiles))
        )
        self._pixels: LRUCache[Any, Pixels] = LRUCache(
            KEPT_BYTES, lambda pixels: min(KEPT_BYTES, sum(array.nbytes for array in pixels))
        )

    def place(
        self, spans: list[Span], images: list[Any], options: Any, salt: Any, room: float, adapter: Adapter | None
    ) -> list[Span]:
        """`room` is how many positions the images may take. All that can be is checked before any is decoded."""
        pieces = self._split(spans)
        if len(images) > self._most:
            message = f"The prompt has {len(images)} images, and limit_mm_per_prompt allows {self._most}."
            raise InvalidInputError(message, "image")
        if (count := sum(piece is None for piece in pieces)) != len(images):
            message = (
                f"The prompt has {count} placeholders ({self.placeholder}) for {len(images)} images: make them match."
            )
            raise InvalidInputError(message, "image")
        if not isinstance(options, Mapping):
            raise checks.invalid("mm_processor_kwargs", "a dictionary", options)
        form, placed = self._format.configured(options) if options else self._format, []
        opened: list[Image | tuple[Grid, list[Tile]]] = []
        for source in images:
            opened.append(self._given_rows(source) if is_rows(source) else self._opener.open(source))
            rows, columns = opened[-1][0] if isinstance(opened[-1], tuple) else form.grid(*opened[-1].size)
            if (room := room - (rows * columns + 1) * form.rows_per_tile) < 0:
                raise InvalidInputError(
                    "The prompt's images do not fit max_model_len: send fewer, or raise it.", "image"
                )
        context = repr(options), repr(salt), adapter and adapter.digest
        for source in images:  # each is dropped once its tiles are made, so only one is ever held decoded
            image = opened.pop(0)
            grid, tiles = image if isinstance(image, tuple) else self._tiles(image, source, form, context, adapter)
            texts = [Tokens(tuple(self._encode(text))) for text in form.layout(grid)]
            shown = [Encoded(tile, range(form.rows_per_tile), form.shared_position_rows) for tile in tiles]
            placed.append([*(span for pair in zip(texts, shown, strict=False) for span in pair), texts[-1]])
        return [span for piece in pieces for span in (placed.pop(0) if piece is None else [piece])]

    def _split(self, spans: list[Span]) -> list[Span | None]:
        """With None for each placeholder."""
        mark, pieces = tuple(self._encode(self.placeholder)), list[Span | None]()
        for is_text, group in groupby(spans, lambda span: isinstance(span, Tokens)):
            if not is_text:
                pieces += group
                continue
            ids, start = tuple(token for span in group if isinstance(span, Tokens) for token in span.ids), 0
            for at, token in enumerate(ids):
                if token == mark[0] and ids[at : at + len(mark)] == mark:
                    pieces += [Tokens(ids[start:at]), None]
                    start = at + len(mark)
            pieces.append(Tokens(ids[start:]))
        return pieces

    def _tiles(
        self, image: Image, source: Any, form: ImageFormat, context: tuple[Any, ...], adapter: Adapter | None
    ) -> tuple[Grid, list[Tile]]:
        rows, columns = form.grid(*image.size)
        size = (rows * columns + 1) * max(3 * form.side**2, 4 * form.rows_per_tile * self._width)
        preparation.hold(size, "image")
        with preparation.scratch(decoding_bytes(image) + 4 * form.side * max(image.size) + 4 * size, "image"):
            image = as_shown(image)
            key = *context, content_digest(image)
            with self._lock:
                tiles = self._known.get(key)
            if tiles is None:
                pixels = [np.asarray(tile) for tile in form.tiles(image)]
                with self._lock:
                    tiles = self._known.setdefault(key, [Tile.of_pixels(array, adapter) for array in pixels])
                    if not preparation.is_budgeted():
                        self._pixels[key] = pixels
        for at, tile in enumerate(() if preparation.is_budgeted() else tiles):
            tile.load = tile.load and partial(self._load, key, source, form, at)
        return form.grid(*image.size), tiles

    def _load(self, key: tuple[Any, ...], source: Any, form: ImageFormat, at: int) -> dict[str, NDArray[np.uint8]]:
        with self._lock:
            pixels = self._pixels.get(key)
        if pixels is None:
            if content_digest(image := as_shown(self._opener.open(source))) != key[-1]:
                raise InvalidInputError(
                    "An image changed while its batch ran: leave it until the call returns.", "image"
                )
            pixels = [np.asarray(tile) for tile in form.tiles(image)]
            with self._lock:
                self._pixels[key] = pixels
        return {"pixels": pixels[at]}

    def _given_rows(self, source: Any) -> tuple[Grid, list[Tile]]:
        if not self._takes_rows:
            raise InvalidInputError("image_embeds are turned off on this engine: set enable_mm_embeds.", "image_embeds")
        given = source if isinstance(source, Mapping) else {"image_embeds": source}
        tensor, length = embeddings.as_tensor("image_embeds", given.get("image_embeds")), self._format.rows_per_tile
        rows, columns = (
            checks.integer("grid", side, 0, 6)
            for side in [*checks.items("grid", given.get("grid", ()), "two sizes"), 0, 0][:2]
        )
        count = rows * columns + 1
        if tensor.shape not in ((count, length, self._width), (count * length, self._width)) or bool(rows) != bool(
            columns
        ):
            expected = f"of shape [{count}, {length}, {self._width}], with a grid of [rows, columns] if it has tiles"
            raise checks.invalid("image_embeds", expected, list(tensor.shape))
        values = embeddings.finite_copy("image_embeds", tensor).reshape(count, length, -1)
        return (rows, columns), [Tile.of_embeddings(part) for part in values]


def is_rows(source: Any) -> bool:
    return isinstance(source, Mapping) or embeddings.holds_floats(source)
