"""An mmproj file: the vision tower that goes with a GGUF model."""

from pathlib import Path

from spanwise.core.errors import CheckpointError, InvalidInputError
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.loading.gguf.checkpoint import GgufCheckpoint
from spanwise.loading.gguf.container import open_gguf
from spanwise.loading.gguf.layout import Config
from spanwise.loading.gguf.settings import Settings
from spanwise.loading.gguf.tensors import Shape
from spanwise.loading.gguf.towers import TOWERS, TowerKind
from spanwise.utils.checks import quoted


def towers_for(text: Settings) -> dict[str, TowerKind]:
    """The kinds of tower that a text model may have, by `projector_type`."""
    kinds = {name: kind for name, kind in TOWERS.items() if text.architecture in kind.architectures}
    return {name: kind for name, kind in kinds.items() if kind.token is None or kind.token in text.vocabulary.tokens}


class Projector:
    """A `Source` of the mmproj file's tensors and the text model's together."""

    def __init__(self, path: Path, text: Settings, config: Config, checkpoint: GgufCheckpoint) -> None:
        """`path` is the mmproj file. The other arguments are the text model's."""
        self.file, self._text = open_gguf(path), checkpoint
        self.settings = Settings(self.file, "clip.vision")
        try:
            kind = self._kind(text)
            if (width := self.settings.get("projection_dim")) != config["hidden_size"]:
                raise InvalidInputError(
                    f"it gives rows of {quoted(width)}, and the model's are {config['hidden_size']}."
                )
            self.config, layout = kind.read(self.settings, text, config)
            self.checkpoint = GgufCheckpoint(self.file, layout, self.settings)
        except InvalidInputError as error:
            message = f"{path} is no mmproj file for this model: {error} Pass the one that came with it as mmproj."
            raise CheckpointError(message) from error
        self._body = kind.body

    def __contains__(self, name: str) -> bool:
        return name in self.checkpoint or self._in_text(name) in self._text

    def find(self, name: str, shape: Shape) -> LazyTensor:
        if self.checkpoint.has_place_for(name):
            return self.checkpoint.find(name, shape)
        return self._text.find(self._in_text(name), shape)

    def _in_text(self, name: str) -> str:
        return f"model.{name.removeprefix(self._body)}" if name.startswith(self._body) else name

    def _kind(self, text: Settings) -> TowerKind:
        metadata, kinds = self.file.metadata, towers_for(text)
        if metadata.get("general.architecture") != "clip" or not metadata.get("clip.has_vision_encoder"):
            raise InvalidInputError("it holds no vision tower.")
        if (name := str(self.settings.get("projector_type", metadata.get("clip.projector_type")))) not in kinds:
            taken = " or ".join(map(quoted, kinds)) or "none"
            raise InvalidInputError(
                f"its projector_type is {quoted(name)}, and this {text.architecture} takes {taken}."
            )
        if metadata.get("clip.use_silu"):
            raise InvalidInputError("it sets clip.use_silu, and only GELU is supported.")
        return kinds[name]
