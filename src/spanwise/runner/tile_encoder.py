"""Runs a model's vision tower, a stage at a time or all at once."""

from typing import cast

from spanwise.core.span import Tile
from spanwise.kernels.buffer import Buffer
from spanwise.loading.loader import LoadedModel
from spanwise.models.vision.tower import Stages, Tower


class TileEncoder:
    def __init__(self, loaded: LoadedModel) -> None:
        self._loaded = loaded
        self._begun: tuple[Tile, Stages] | None = None

    def advance(self, tile: Tile) -> Buffer | None:
        """Runs the tile's next stage, and after the last gives its embeddings. Work on another tile is dropped."""
        begun, self._begun = self._begun, None  # so that an interrupted stage is never resumed
        stages = begun[1] if begun and begun[0] is tile else self._start(tile)
        if (embeddings := self._run_stage(tile, stages)) is None:
            self._begun = tile, stages
        return embeddings

    def encode(self, tile: Tile) -> Buffer:
        """Runs every stage."""
        stages = self._start(tile)
        while (embeddings := self._run_stage(tile, stages)) is None:
            pass
        return embeddings

    def _start(self, tile: Tile) -> Stages:
        return cast(Tower, self._loaded.model.tower).encode(tile.inputs())

    def _run_stage(self, tile: Tile, stages: Stages) -> Buffer | None:
        lora, adapter = self._loaded.lora, tile.adapter
        slot = lora.activate([adapter], self._loaded.registry)[0] if adapter and adapter.updates else None
        try:
            with lora.using(slot):
                next(stages)
        except StopIteration as end:
            embeddings: Buffer = end.value
            return embeddings
        return None
