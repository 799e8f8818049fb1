"""Gives the pooling tasks of a model whose classifier is an adapter's."""

import copy
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from spanwise.core.errors import CheckpointError, unsupported
from spanwise.kernels.dtypes import Array
from spanwise.kernels.formats.lazy_tensor import LazyTensor
from spanwise.layers.weights import Source, Weights
from spanwise.loading.loader import LoadedModel
from spanwise.loading.peft.config import MERGE
from spanwise.loading.pooler import Pooler, build_pooler
from spanwise.loading.sentence_transformers import SentenceModules
from spanwise.lora.adapter import Adapter, SavedClassifier
from spanwise.models.model import head_of, labels_of
from spanwise.options import EngineArgs

LAST_LAYERS = ("classifier.out_proj.weight", "classifier.weight", "score.weight")


class AdapterPoolers:
    """The `Pooler` for each adapter. It is thread-safe, and a classifier is packed by the first step that runs it."""

    def __init__(self, args: EngineArgs, loaded: LoadedModel) -> None:
        # Not `loaded` itself, whose store calls this: a cycle would keep a closed model's weights.
        self._args, self._base, self._config, self._shape = args, loaded.pooler, loaded.config, loaded.shape
        self._kernels, self._registry = loaded.kernels, loaded.registry
        self._built: WeakKeyDictionary[SavedClassifier, Pooler] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def of(self, adapter: Adapter | None) -> Pooler:
        if (
            adapter
            and self._base.model.segmenter
            and (adapter.classifier or (adapter.layers and adapter.layers.replaced))
        ):
            raise unsupported("modules_to_save on a segmentation model", MERGE)
        if adapter is None or adapter.classifier is None:
            return self._base
        with self._lock:
            if adapter.classifier not in self._built:
                self._built[adapter.classifier] = self._build(adapter.classifier)
            return self._built[adapter.classifier]

    def forget(self) -> None:
        with self._lock:
            self._built.clear()

    def _build(self, saved: SavedClassifier) -> Pooler:
        base, model, kind = self._base, copy.copy(self._base.model), saved.kind or head_of(self._config)
        if kind not in ("sequence", "token"):
            raise CheckpointError("It holds a classifier of no known kind: set its task_type to SEQ_CLS or TOKEN_CLS.")
        config = self._label_config(saved, kind)
        source, labels = _ClassifierSource(self._registry.source, saved.tensors), labels_of(config)
        model.classifier = model.make_classifier(Weights(self._kernels, source), kind, labels, self._shape.hidden_size)
        if unread := sorted(name for name in saved.tensors.keys() - source.found if ".pooler." not in f".{name}"):
            raise CheckpointError(f"It is for another model: the classifier of {base.name} has no {unread[0]}.")
        own = build_pooler(
            model, self._shape, config, self._args, SentenceModules(), lambda _: Weights(self._kernels, source)
        )
        recipes = {task: recipe for task, recipe in own.recipes.items() if task.endswith("classify")}
        if config is self._config:  # it may also name an activation, in files of its own
            recipes = {task: replace(base.recipes[task], layers=model.classifier.layers) for task in recipes}
        embeddings = {task: recipe for task, recipe in base.recipes.items() if not task.endswith("classify")}
        if "classify" not in base.recipes:  # the classifier was not trained on texts as an embedding model writes them
            base = replace(base, format=replace(base.format, default_prompt_name=None, message_format=None))
        return replace(base, model=model, default_task=own.default_task, recipes=embeddings | recipes)

    def _label_config(self, saved: SavedClassifier, kind: str) -> dict[str, Any]:
        """The first config that has as many labels as the classifier: the adapter's, the model's or a plain one."""
        own = labels_of(self._config) if head_of(self._config) == kind else []
        count = next((len(saved.tensors[name]) for name in LAST_LAYERS if name in saved.tensors), len(own))
        if isinstance(names := saved.config.get("id2label"), dict) and len(names) == count:
            return dict(saved.config)
        return self._config if own and len(own) == count else {"num_labels": count}


class _ClassifierSource:
    """Gives an adapter's tensors, or else the checkpoint's. Either may put the base model's prefix in a name."""

    def __init__(self, checkpoint: Source, tensors: Mapping[str, Array]) -> None:
        self._checkpoint, self._tensors = checkpoint, tensors
        self.found: set[str] = set()

    def __contains__(self, name: str) -> bool:
        replaces_module = self._saved_as(f"{name.rpartition('.')[0]}.weight") is not None
        return self._saved_as(name) is not None if replaces_module else name in self._checkpoint

    def find(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if (saved := self._saved_as(name)) is None:
            if name not in self._checkpoint:
                raise CheckpointError(
                    f"Its classifier needs {name}, which neither it nor the model holds: train it with that module in "
                    "modules_to_save."
                )
            return self._checkpoint.find(name, shape)
        if (values := self._tensors[saved]).shape != shape:
            raise CheckpointError(f"It is for another model: here {saved} is {list(shape)}, not {list(values.shape)}.")
        self.found.add(saved)
        return LazyTensor.of(values)

    def _saved_as(self, name: str) -> str | None:
        return next((own for own in self._tensors if name in (own, own.partition(".")[2])), None)
