"""Runs a model's vision tower, a stage at a time or all at once."""

from typing import cast

from spanwise.core.span import Tile
from spanwise.kernels.buffer import Buffer
from spanwise.layers.lora_slots import SlotChoice
from spanwise.loading.loader import LoadedModel
from spanwise.lora.adapter import LayerChanges
from spanwise.models.vision.tower import Stages, Tower
from spanwise.runner.variants import Variants


class TileEncoder:
    """Runs the tower with each tile's adapter, and keeps one tile's progress between steps."""

    def __init__(self, variants: Variants) -> None:
        self._variants = variants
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
        loaded, _ = self._variant(tile)
        return cast(Tower, loaded.model.tower).encode(tile.inputs())

    def _variant(self, tile: Tile) -> tuple[LoadedModel, LayerChanges | None]:
        changes = tile.adapter and tile.adapter.layers
        return self._variants.of(changes) if changes else (self._variants.base, None)

    def _run_stage(self, tile: Tile, stages: Stages) -> Buffer | None:
        loaded, changes = self._variant(tile)
        choice = SlotChoice(loaded.lora.activate([changes], loaded.registry)[0]) if changes else None
        try:
            with loaded.lora.using(choice):
                next(stages)
        except StopIteration as end:
            embeddings: Buffer = end.value
            return embeddings
        return None
