"""What an adapter does to the embeddings and the LM head, which the base model may tie."""

from dataclasses import replace
from typing import Any

from spanwise.core.errors import CheckpointError, unsupported
from spanwise.loading.peft.base_model import BaseModel
from spanwise.loading.peft.config import MERGE, is_own_copy, trained_token_ids
from spanwise.loading.peft.modules import SavedModule, are_equal
from spanwise.lora.adapter import TableChange, TokenRows


class SavedTables:
    def __init__(self, base: BaseModel, config: dict[str, Any]) -> None:
        self._base, self._config, embedding, head = base, config, base.registry.embedding, base.registry.head
        self._embedding_name, self._head_name = (own.origins[0].name if own else None for own in (embedding, head))
        self._embedding, self._head = SavedModule("", {}, {}), SavedModule("", {}, {})

    def take(self, module: SavedModule) -> bool:
        """Keeps the module if it is the embeddings or the LM head, and tells whether it did."""
        if module.parameters.keys() - {"weight", "bias"}:
            return False
        name = self._base.find(module.name)
        if name is not None and name == self._embedding_name:
            self._embedding = module
        elif self._head_name and (name == self._head_name or module.name.rpartition(".")[2] == "lm_head"):
            self._head = module
        return module is self._embedding or module is self._head

    def changes(self, classifies: bool) -> tuple[TableChange | None, TableChange | None]:
        """The changes to the embeddings and to the LM head."""
        if self._embedding_name is None:
            return None, None
        embedding = self._change(self._embedding, self._embedding_name, may_grow=classifies)
        head = self._change(self._head, self._head_name) if self._head_name else TableChange()
        if self._embedding_name == self._head_name and not classifies:
            embedding, head = self._tied(embedding, head)
        return _unless_empty(embedding), _unless_empty(head)

    def _tied(self, embedding: TableChange, head: TableChange) -> tuple[TableChange, TableChange]:
        """A weight that PEFT loads in place reaches both tables, and so do trained tokens."""
        embedding_apart, head_apart = (is_own_copy(self._config, own.name) for own in (self._embedding, self._head))
        if not embedding_apart and not head_apart:
            if embedding.weight is None:
                embedding = embedding._replace(weight=head.weight)
            head = head._replace(weight=embedding.weight)
        elif embedding.weight is not None and head.weight is not None and are_equal(embedding.weight, head.weight):
            head = head._replace(weight=embedding.weight)
        if embedding.tokens and not head.tokens and not head_apart:
            if self._head.has_lora:
                raise unsupported("trainable_token_indices beside a LoRA on the tied LM head", MERGE)
            head = head._replace(tokens=embedding.tokens)
        return embedding, head

    def _change(self, module: SavedModule, name: str, may_grow: bool = False) -> TableChange:
        """A classifier's embeddings may have grown, as for a padding token. No prompt can hold such a token's id."""
        base, (count, width) = self._base, self._base.registry.shapes[name]
        saved = module.parameters.get("weight")
        size = count if saved is None or saved.shape[1:] != (width,) else len(saved)
        if size < count or (size > count and not may_grow):
            raise unsupported(f"A resized vocabulary ({size} tokens in {module.name}, and {count} in the model)", MERGE)
        cropped = module if saved is None else replace(module, parameters={"weight": saved[:count]})
        weight, shift, update = base.changed(cropped, "weight", name), base.bias_shift(module), None
        under = base.weight_under(module, name) if "magnitude" in module.peft_tensors else None
        if module is self._embedding and module.has_lora:
            update = module.update(width, size, None if under is None else under.T)
        elif module.has_lora or shift is not None:
            update = module.update(size, width, under, shift)
        return TableChange(weight, update, self._tokens(module, size, width))

    def _tokens(self, module: SavedModule, count: int, width: int) -> TokenRows | None:
        if (rows := module.peft_tensors.get("token_rows")) is None:
            return None
        ids = trained_token_ids(self._config, module.name, count)
        if not ids or rows.shape != (len(ids), width):
            raise CheckpointError(
                f"It is for another model: {module.name}'s trained rows are not {len(ids)} by {width}."
            )
        places = {token: at for at, token in enumerate(ids)}  # of an id that is listed twice, the last row counts
        return TokenRows(list(places), rows[list(places.values())])


def _unless_empty(change: TableChange) -> TableChange | None:
    return change if any(part is not None for part in change) else None
