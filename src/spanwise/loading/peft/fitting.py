"""Fits an adapter's saved modules to the loaded model, and checks that they were made for it."""

import hashlib
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from spanwise.core.errors import CheckpointError, unsupported
from spanwise.core.span import Vectors
from spanwise.kernels.dtypes import Array
from spanwise.loading.peft.base_model import BaseModel, without_layer_numbers
from spanwise.loading.peft.config import MERGE, classifier_kind
from spanwise.loading.peft.modules import SavedModule
from spanwise.loading.peft.nomic_names import with_nomics_names
from spanwise.loading.peft.tables import SavedTables
from spanwise.lora.adapter import Adapter, LayerChanges, SavedClassifier, Update
from spanwise.utils.narrow_floats import to_float32

CLASSIFIER_MODULE = re.compile(r"(score|classifier|pre_classifier)(\.\w+)?")
POOLER_MODULE = re.compile(r"(\w+\.)?pooler\.dense|head\.(dense|norm)")
"""What stands before a classifier: BERT's pooler, or ModernBERT's head."""


def fit_adapter(
    base: BaseModel,
    config: dict[str, Any],
    modules: list[SavedModule],
    model_config: dict[str, Any],
    soft_prompt: Vectors | None,
) -> Adapter:
    """Sorts saved modules into an `Adapter`. `model_config` is the config.json beside them, or is empty."""
    modules = with_nomics_names(base, modules)
    tables, heads, layers = SavedTables(base, config), list[SavedModule](), list[SavedModule]()
    has_classifier = any(CLASSIFIER_MODULE.fullmatch(module.name) for module in modules)
    for module in modules:
        is_pooler = POOLER_MODULE.fullmatch(module.name) and (has_classifier or not base.never_runs(module.name))
        if is_pooler or CLASSIFIER_MODULE.fullmatch(module.name):
            heads.append(module)
        elif not base.never_runs(module.name) and not tables.take(module):
            layers.append(module)
    embedding, head = tables.changes(classifies=bool(heads))
    changes = _layer_changes(base, layers)
    _check_depth(base, config, layers)
    tensors = {name: values for module in heads for name, values in _classifier_tensors(base, module).items()}
    classifier = SavedClassifier(tensors, classifier_kind(config), model_config) if heads else None
    if not (layers or embedding or head or classifier or soft_prompt):
        raise CheckpointError("It holds no tensor for any layer that this model runs: save it again.")
    # A soft prompt's rows are in the prompt's own digests, and a classifier changes nothing that is cached.
    digest = _digest(changes and changes.digest, embedding, head) if changes or embedding or head else b""
    return Adapter(digest, changes, embedding, head, classifier, soft_prompt)


def _layer_changes(base: BaseModel, modules: list[SavedModule]) -> LayerChanges | None:
    updates: dict[str, Update] = {}
    replaced: dict[str, Array] = {}
    for module in modules:
        if "token_rows" in module.peft_tensors:
            raise unsupported(f"trainable_token_indices on {module.name}", "list it in modules_to_save instead")
        name, roles = base.find(module.name), set(module.parameters)
        if name in base.registry.gathered:
            raise unsupported(f"A change to {module.name}", MERGE)
        if name is not None and name in base.lora_targets:
            roles.discard("bias")  # it is an update's shift
            if update := _update(base, module, name):
                updates[name] = update
        elif module.has_lora:
            roles.discard("weight")
            replaced[base.require(module.name)] = _merged(base, module)
        for role in roles:
            if (own := base.changed(module, role, known := base.require(module.name, role))) is not None:
                replaced[known] = own
    if after_layers := [name for name in replaced if name.startswith(("lm_head.", "cls."))]:
        raise unsupported(f"A change to {after_layers[0]}", MERGE)
    if not updates and not replaced:
        return None
    return LayerChanges(_digest(sorted(updates.items()), sorted(replaced.items())), updates, replaced)


def _update(base: BaseModel, module: SavedModule, name: str) -> Update | None:
    module.check_shape("weight", base.registry.shapes[name])
    (outputs, inputs), shift = base.lora_targets[name], base.bias_shift(module)
    weight = base.weight_under(module, name) if "magnitude" in module.peft_tensors else None
    if weight is not None and name in base.registry.transposed:
        weight = weight.T
    return module.update(outputs, inputs, weight, shift) if module.has_lora or shift is not None else None


def _merged(base: BaseModel, module: SavedModule) -> Array:
    """The weight with its LoRA merged in, for a matrix that has no LoRA slots, such as a router or a position table."""
    name = base.require(module.name)
    if ".experts." in name or len(base.registry.shapes[name]) != 2 or "lora_bias" in module.peft_tensors:
        raise CheckpointError(f"It changes {module.name}, which {base.name} cannot tune with LoRA: {MERGE}.")
    module.check_shape("weight", base.registry.shapes[name])
    return module.merged(base.weight_under(module, name), name in base.registry.transposed)


def _classifier_tensors(base: BaseModel, module: SavedModule) -> dict[str, Array]:
    """A classifier module's tensors, with any LoRA merged in. The model need not have loaded what that adds to."""
    tensors, source = {role: to_float32(own) for role, own in module.parameters.items()}, base.registry.source

    def tensor(role: str, *shape: int) -> Array:
        name = f"{module.name}.{role}"
        name = base.find(module.name, role) or (name if name in source else name.partition(".")[2])
        return tensors[role] if role in tensors else to_float32(source.find(name, shape).read())

    if module.has_lora:
        outputs, inputs = len(module.peft_tensors["up"]), module.peft_tensors["down"].shape[-1]
        tensors["weight"] = module.merged(tensor("weight", outputs, inputs))
        if "lora_bias" in module.peft_tensors:
            tensors["bias"] = tensor("bias", outputs) + module.peft_tensors["lora_bias"]
    return {f"{module.name}.{role}": values for role, values in tensors.items()}


def _check_depth(base: BaseModel, config: dict[str, Any], modules: Collection[SavedModule]) -> None:
    """Refuses an adapter for a model of the same width with fewer layers.

    Unless layers were picked, PEFT tunes a target module in every layer.
    """
    targets = config.get("target_modules")
    is_picked = config.get("layers_to_transform") is not None or config.get("exclude_modules")
    if is_picked or "peft_version" not in config or not isinstance(targets, list):
        return
    endings = tuple(f".{target}.weight" for target in targets if not re.search(r"(^|\.)\d+\.", str(target)))
    changed = {base.find(module.name) for module in modules}
    kinds = {without_layer_numbers(base.require(module.name)) for module in modules if module.has_lora}
    for name in base.lora_targets:
        if name not in changed and name.endswith(endings) and without_layer_numbers(name) in kinds:
            raise CheckpointError(f"It is for another model, with fewer layers: it has no update for {name}.")


def _digest(*parts: Any) -> bytes:
    """A hash of arrays and plain values, in nested tuples and lists."""
    content = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            content.update(repr((part.shape, part.dtype)).encode())
            content.update(np.ascontiguousarray(part).view(np.uint8).data)
        else:
            content.update(_digest(*part) if isinstance(part, tuple | list) else f"{part!r},".encode())
    return content.digest()
