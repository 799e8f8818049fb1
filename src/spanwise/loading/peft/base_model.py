"""The base model's tensors, under the names that PEFT gives them."""

import re

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import Array
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.loading.peft.modules import SavedModule, are_equal
from spanwise.utils.narrow_floats import to_float32

OLDER_NORM_NAMES = {"weight": "gamma", "bias": "beta"}
OLDER_PATHS = {
    ".mlp.gate.": ".block_sparse_moe.gate.",
    ".embed_vision.patch_dense.": ".vision_embedder.patch_dense.",
    ".embed_vision.multimodal_embedder.": ".embed_vision.",
}
"""Checkpoints keep the names that earlier versions of Transformers gave these modules."""
WRAPPERS = re.compile(r"^(model\.|language_model\.)+|(?<=vision_tower\.)vision_model\.")
"""The parts of a name that depend on the version, and on whether a multimodal model or its text model was saved."""


class BaseModel:
    def __init__(self, name: str, registry: WeightRegistry) -> None:
        self.name, self.registry, self.lora_targets = name, registry, registry.lora_targets()
        nested = [known for known in reversed(registry.shapes) if known.count(".") > 1]
        self._by_body_name = {known.partition(".")[2]: known for known in nested}
        self._by_bare_name = {WRAPPERS.sub("", known): known for known in registry.shapes}

    def find(self, module: str, role: str = "weight") -> str | None:
        """The checkpoint's name for a tensor that the model has loaded."""
        for name in f"{module}.{role}".lstrip("."), f"{module}.{OLDER_NORM_NAMES.get(role, role)}":
            older = [name.replace(newer, old, 1) for newer, old in OLDER_PATHS.items()]
            # A model's body is saved with or without the name that it has under a head.
            bare = [self._by_bare_name.get(WRAPPERS.sub("", own)) for own in (name, *older)]
            for known in name, *older, name.partition(".")[2], self._by_body_name.get(name), *bare:
                if known in self.registry.shapes:
                    return known
        return None

    def require(self, module: str, role: str = "weight") -> str:
        if (name := self.find(module, role)) is None:
            raise CheckpointError(
                f"It changes {module}.{role}, which {self.name} lacks. Check that it was made for this model."
            )
        return name

    def never_runs(self, module: str) -> bool:
        """Whether a module is one that the engine leaves out, such as an unused head or tower."""
        unused = [*self.registry.unused, *([] if self.registry.head else ["lm_head", "cls.predictions"])]
        return any(f".{name}." in f".{module}." for name in unused)

    def read(self, name: str) -> Array:
        return self.registry.stored(name).read()

    def changed(self, module: SavedModule, role: str, name: str) -> Array | None:
        """The adapter's whole tensor in place of `name`. None if it has none, or only a copy of the model's."""
        module.check_shape(role, self.registry.shapes[name])
        own = module.parameters.get(role)
        return None if own is None or are_equal(own, self.read(name)) else own.copy()

    def weight_under(self, module: SavedModule, name: str) -> Array:
        """The weight that the module's LoRA adds to."""
        return module.parameters["weight"] if "weight" in module.parameters else self.read(name)

    def bias_shift(self, module: SavedModule) -> Array | None:
        """The adapter's bias minus the model's, or None if it does not change it."""
        if "bias" not in module.parameters:
            return None
        own = self.changed(module, "bias", name := self.require(module.name, "bias"))
        return None if own is None else to_float32(own) - to_float32(self.read(name))


def without_layer_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
