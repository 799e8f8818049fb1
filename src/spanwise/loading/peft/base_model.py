"""The base model's tensors, under the names that PEFT gives them."""

import re

from spanwise.core.errors import CheckpointError
from spanwise.kernels.dtypes import Array
from spanwise.layers.weight_registry import WeightRegistry
from spanwise.loading.peft.modules import SavedModule, are_equal
from spanwise.utils.narrow_floats import to_float32

OLDER_NORM_NAMES = {"weight": "gamma", "bias": "beta"}
OTHER_PATHS = [
    # Checkpoints keep the names that Transformers 4 gave these modules.
    ("model.language_model.", "language_model.model."),
    (".mlp.gate.", ".block_sparse_moe.gate."),
    # An adapter may be made for a multimodal model, and run on its text model, or the reverse.
    ("model.language_model.", "model."),
    ("model.", "model.language_model."),
]


class BaseModel:
    def __init__(self, name: str, registry: WeightRegistry) -> None:
        self.name, self.registry, self.lora_targets = name, registry, registry.lora_targets()
        nested = [known for known in reversed(registry.shapes) if known.count(".") > 1]
        self._by_body_name = {known.partition(".")[2]: known for known in nested}

    def find(self, module: str, role: str = "weight") -> str | None:
        """The checkpoint's name for a tensor that the model has loaded."""
        for name in f"{module}.{role}".lstrip("."), f"{module}.{OLDER_NORM_NAMES.get(role, role)}":
            others = [name.replace(own, other, 1) for own, other in OTHER_PATHS]
            # A model's body is saved with or without the name that it has under a head.
            for known in name, *others, name.partition(".")[2], self._by_body_name.get(name):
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
        unused = [*self.registry.unused, *([] if self.registry.head else ["lm_head", "cls.predictions"])]
        return any(f".{name}." in f".{module}." for name in unused)

    def read(self, name: str) -> Array:
        return self.registry.stored(name).read()

    def changed(self, module: SavedModule, role: str, name: str) -> Array | None:
        """The module's own tensor in place of `name`, unless it has none or a mere copy."""
        module.check_shape(role, self.registry.shapes[name])
        own = module.parameters.get(role)
        return None if own is None or are_equal(own, self.read(name)) else own.copy()

    def weight_under(self, module: SavedModule, name: str) -> Array:
        """The weight that the module's LoRA adds to."""
        return module.parameters["weight"] if "weight" in module.parameters else self.read(name)

    def bias_shift(self, module: SavedModule) -> Array | None:
        if "bias" not in module.parameters:
            return None
        own = self.changed(module, "bias", name := self.require(module.name, "bias"))
        return None if own is None else to_float32(own) - to_float32(self.read(name))


def without_layer_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
