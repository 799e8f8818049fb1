"""Puts images where a prompt's placeholders stand, as spans for a model's tower to fill."""

import math
import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray
from PIL.Image import Image

from spanwise.core.errors import InvalidInputError
from spanwise.core.span import Encoded, Span, Tile, Tokens
from spanwise.lora.adapter import Adapter
from spanwise.models.vision.tower import Grid, ImageFormat, Tiling, image_limit
from spanwise.options import EngineArgs
from spanwise.prompts.media.images import ImageOpener, as_shown, content_digest, decoding_bytes
from spanwise.prompts.media.sources import Sources
from spanwise.prompts.tokenizers.tokenizer import Tokenizer
from spanwise.utils import checks, float_arrays, preparation

KEPT_BYTES = 256 << 20

Pixels = list[NDArray[np.uint8]]


class ImageEmbeds(NamedTuple):
    """One image of `image_embeds`, not yet copied: `[rows, width]` or `[tiles, rows, width]`."""

    grid: Grid
    rows: float_arrays.Floats


class CachedTiles(NamedTuple):
    tiles: list[Tile]
    size: int
    """The tiles' bytes, as pixels or as embeddings, whichever is larger."""


class ImageProcessor:
    """Cuts images into tiles for the vision tower.

    Tiles are cached by the image's content, so the tower sees it once. A prompt keeps its own tiles alive.

    Under a budget, a request waits for room before its images are decoded, and then holds their pixels. `LLM` checks a
    whole batch before it runs any, so it keeps only the latest pixels, and decodes the rest again when they are due.
    """

    def __init__(
        self, images: ImageFormat, args: EngineArgs, width: int, tokenizer: Callable[[], Tokenizer], sources: Sources
    ) -> None:
        self._format, self._tokenizer = images.configured(args.mm_processor_kwargs or {}), tokenizer
        self.placeholder, self._width = images.placeholder, width + images.extra_width
        self._opener = ImageOpener(sources)
        self._takes_embeds = args.enable_mm_embeds
        limit = images.max_images if (asked := image_limit(args.limit_mm_per_prompt)) is None else asked
        self._max_images = min(limit, 1) if images.max_images == 1 else limit
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        """Empties the caches of tiles and pixels."""
        self._known: LRUCache[Any, CachedTiles] = LRUCache(KEPT_BYTES, lambda kept: min(KEPT_BYTES, kept.size))
        self._pixels: LRUCache[Any, Pixels] = LRUCache(
            KEPT_BYTES, lambda pixels: min(KEPT_BYTES, sum(array.nbytes for array in pixels))
        )

    def max_bytes(self, room: int) -> int:
        """About the most that the embeddings of a prompt's images take, within `room` positions."""
        return 4 * self._width * min(room, self._max_images * self._format.max_rows)

    def format_with(self, options: Any) -> ImageFormat:
        """Checks and applies a prompt's `mm_processor_kwargs`."""
        if not isinstance(options, Mapping):
            raise checks.invalid("mm_processor_kwargs", "a dictionary", options)
        return self._format.configured(options) if options else self._format

    def place(
        self, spans: list[Span], images: list[Any], options: Any, salt: Any, room: float, adapter: Adapter | None
    ) -> list[Span]:
        """Replaces each placeholder in `spans` with the spans of its image.

        `options` is `mm_processor_kwargs`, `salt` is `cache_salt`, and `room` is how many positions the images may
        take. Their number and sizes are checked before any is decoded.
        """
        pieces = self._split(spans)
        images = [
            each for source in images for each in (self._split_embeds(source) if _is_embeds(source) else [source])
        ]
        self._check_count(len(images), placeholders=sum(piece is None for piece in pieces))
        form, placed = self.format_with(options), []
        opened = self._open(images, form, room)
        context = repr(options), repr(salt), adapter and adapter.digest
        for source in images:  # each is dropped once its tiles are made, so only one is ever held decoded
            if isinstance(image := opened.pop(0), ImageEmbeds):
                placed.append(self._spans(form, image.grid, self._embeds_tiles(image)))
            else:
                placed.append(self._spans(form, *self._tiles(image, source, form, context, adapter)))
        spans = [span for piece in pieces for span in (placed.pop(0) if piece is None else [piece]) if len(span)]
        return self._with_whole_newlines(spans) if images else spans

    def _check_count(self, count: int, placeholders: int) -> None:
        if count > self._max_images:
            remedy = (
                "send one, as this model takes no more" if self._format.max_images == 1 else "send fewer, or raise it"
            )
            message = f"The prompt has {count} images, and limit_mm_per_prompt allows {self._max_images}: {remedy}."
            raise InvalidInputError(message, "image")
        if placeholders != count:
            raise InvalidInputError(
                f"The prompt has {placeholders} placeholders ({self.placeholder}) for {count} images: make them match. "
                "One that a message quotes counts too, and a chat's images add their own.",
                "image",
            )

    def _open(self, images: list[Any], form: ImageFormat, room: float) -> list[Image | ImageEmbeds]:
        """Reads the images' sizes, and claims the memory that they will take."""
        opened, size = list[Image | ImageEmbeds](), 0
        remedy = f"send fewer or lower {form.size_option} in mm_processor_kwargs" if form.size_option else "send fewer"
        for source in images:
            opened.append(image := source if isinstance(source, ImageEmbeds) else self._opener.open(source))
            tiling = form.tiling(image.grid if isinstance(image, ImageEmbeds) else form.grid(*image.size))
            if (room := room - tiling.tiles * tiling.rows) < 0:
                raise InvalidInputError(
                    f"The prompt's images do not fit max_model_len, and one takes {tiling.tiles * tiling.rows} tokens: "
                    f"{remedy}, or raise max_model_len.",
                    "image",
                )
            size += 0 if isinstance(image, ImageEmbeds) else self._kept_bytes(tiling)
        try:
            preparation.hold(size, "image")
        except InvalidInputError as error:
            raise InvalidInputError(f"{error} Its images take {size >> 20} MiB: {remedy}.", "image") from None
        return opened

    def _kept_bytes(self, tiling: Tiling) -> int:
        """An image is kept as pixels until it is encoded, and then as embeddings."""
        return max(_pixel_bytes(tiling), 4 * tiling.tiles * tiling.rows * self._width)

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer().encode(text, add_special_tokens=False))

    def _with_whole_newlines(self, spans: list[Span]) -> list[Span]:
        """Where an image's own newlines meet the prompt's, tokenises them as one text, which may be one token."""
        decode, joined = self._tokenizer().decode, spans[:1]
        for span in spans[1:]:
            if isinstance(last := joined[-1], Tokens) and isinstance(span, Tokens):
                seam = [decode([token]) for token in (last.ids[-1], span.ids[0])]
                if all(set(text) == {"\n"} for text in seam):
                    joined[-1] = Tokens(last.ids[:-1] + self._encode("".join(seam)) + span.ids[1:])
                    continue
            joined.append(span)
        return joined

    def _spans(self, form: ImageFormat, grid: Grid, tiles: list[Tile]) -> list[Span]:
        """The spans that replace an image's placeholder: its tiles, and the model's text around them."""
        texts = [Tokens(self._encode(text)) for text in form.layout(grid)]
        rows, offsets = range(form.tiling(grid).rows), form.offsets(grid)
        shown = [Encoded(tile, rows, offsets, form.max_bidirectional_rows > 0) for tile in tiles]
        return [*(span for pair in zip(texts, shown, strict=False) for span in pair), texts[-1]]

    def _split(self, spans: list[Span]) -> list[Span | None]:
        """Cuts `spans` at the placeholders, and puts None for each."""
        mark, pieces = self._encode(self.placeholder), list[Span | None]()
        for is_text, group in groupby(spans, lambda span: isinstance(span, Tokens)):
            if not is_text:
                pieces += group
                continue
            ids, start = tuple(token for span in group if isinstance(span, Tokens) for token in span.ids), 0
            for at, token in enumerate(ids if mark[0] in ids else ()):
                if token == mark[0] and ids[at : at + len(mark)] == mark:
                    pieces += [Tokens(ids[start:at]), None]
                    start = at + len(mark)
            pieces.append(Tokens(ids[start:]))
        return pieces

    def _tiles(
        self, image: Image, source: Any, form: ImageFormat, context: tuple[Any, ...], adapter: Adapter | None
    ) -> tuple[Grid, list[Tile]]:
        """Decodes an image, and finds or makes its tiles. `context` is what else their cache key holds."""
        tiling = form.tiling(form.grid(*image.size))
        size = self._kept_bytes(tiling)
        spare = size - _pixel_bytes(tiling)  # is held for the embeddings, which come later
        with preparation.scratch(max(0, decoding_bytes(image) + _resizing_bytes(image, tiling) - spare), "image"):
            image = as_shown(image)
            key = *context, content_digest(image)
            with self._lock:
                kept = self._known.get(key)
            if kept is None:
                pixels = [np.asarray(tile) for tile in form.tiles(image)]
                kept = CachedTiles([Tile.of_pixels(array, adapter) for array in pixels], size)
                with self._lock:
                    kept = self._known.setdefault(key, kept)
                    if not preparation.is_budgeted():
                        self._pixels[key] = pixels
        for at, tile in enumerate(() if preparation.is_budgeted() else kept.tiles):
            tile.load = tile.load and partial(self._load, key, source, form, at)
        return form.grid(*image.size), kept.tiles

    def _load(self, key: tuple[Any, ...], source: Any, form: ImageFormat, at: int) -> dict[str, NDArray[np.uint8]]:
        """The pixels of tile `at`, `[height, width, 3]`. If they were evicted, the image is decoded again."""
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

    def _split_embeds(self, source: Any) -> list[ImageEmbeds]:
        """Checks `image_embeds` against its grids, and cuts it into its images."""
        if not self._takes_embeds:
            raise InvalidInputError("image_embeds are turned off on this engine: set enable_mm_embeds.", "image_embeds")
        form, fields = self._format, dict(source) if isinstance(source, Mapping) else {"image_embeds": source}
        tensor = float_arrays.as_tensor("image_embeds", fields.pop("image_embeds", None))
        fields = {name: _integers(name, value) if isinstance(value, str) else value for name, value in fields.items()}
        grids = form.given_grids(fields, math.prod(tensor.shape[:-1]))
        tilings = [form.tiling(grid) for grid in grids]
        lengths = [tiling.tiles * tiling.rows for tiling in tilings]
        flat = sum(lengths), self._width
        tiled = sum(tiling.tiles for tiling in tilings), tilings[0].rows, self._width
        if tensor.shape == flat:
            ends = accumulate(lengths)
            parts = [tensor[end - length : end] for end, length in zip(ends, lengths, strict=True)]
        elif tensor.shape == tiled and len(set(lengths)) == 1:
            parts = [tensor[at : at + tilings[0].tiles] for at in range(0, len(tensor), tilings[0].tiles)]
        else:
            raise checks.refusal(
                "image_embeds",
                f"image_embeds has the shape {list(tensor.shape)}, and its grid implies {list(flat)}",
                "send the grid that came with it",
            )
        if 0 < form.max_bidirectional_rows < max(tiling.rows for tiling in tilings):
            raise checks.refusal(
                "image_embeds",
                f"image_embeds has an image of over {form.max_bidirectional_rows} rows",
                "send at most that many for each",
            )
        return [ImageEmbeds(grid, part) for grid, part in zip(grids, parts, strict=True)]

    def _embeds_tiles(self, image: ImageEmbeds) -> list[Tile]:
        values = float_arrays.finite_copy("image_embeds", image.rows)
        return list(map(Tile.of_embeddings, values.reshape(self._format.tiling(image.grid).tiles, -1, self._width)))


def _pixel_bytes(tiling: Tiling) -> int:
    return 3 * tiling.tiles * tiling.height * tiling.width


def _resizing_bytes(image: Image, tiling: Tiling) -> int:
    """The peak memory of tiling an image. Pillow resizes one side at a time, and EXIF may yet turn the image."""
    halfway = max(tiling.width * image.height, tiling.height * image.width)
    return 4 * halfway + 4 * _pixel_bytes(tiling)


def _integers(name: str, encoded: str) -> NDArray[Any]:
    from spanwise.prompts.media.wire import decode_tensor  # its archive readers are slow to import

    return decode_tensor(checks.quoted(name), encoded, may_be_integers=True)


def _is_embeds(source: Any) -> bool:
    return isinstance(source, Mapping) or float_arrays.holds_floats(source)
