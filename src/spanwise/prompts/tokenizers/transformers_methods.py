"""The further members of a Transformers tokenizer that scripts use: padding, batches and the vocabulary."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from spanwise.core.errors import InvalidInputError
from spanwise.prompts.tokenizers.encoding import Encoding, as_tensor, padded
from spanwise.prompts.tokenizers.settings import NO_LIMIT
from spanwise.utils import checks

NO_PADDING = (False, "do_not_pad")
REMEDY = "spanwise.tokenizers.get_tokenizer gives Transformers' own tokenizer"


class TransformersMethods:
    """A base of `Tokenizer`, which has the attributes that are declared here."""

    model_max_length: int
    padding_side: str
    unk_token_id: int | None
    all_special_ids: list[int]
    encode: Callable[..., Any]
    decode: Callable[..., str]
    _backend: Any
    _pad: tuple[str | None, int | None]

    @property
    def pad_token(self) -> str | None:
        """Setting this or its id sets the other."""
        return self._pad[0]

    @pad_token.setter
    def pad_token(self, token: str | None) -> None:
        self._pad = token, None if token is None else self.convert_tokens_to_ids(token)

    @property
    def pad_token_id(self) -> int | None:
        return self._pad[1]

    @pad_token_id.setter
    def pad_token_id(self, id: int | None) -> None:
        self._pad = None if id is None or id < 0 else self._backend.id_to_token(id), id

    @property
    def vocab(self) -> dict[str, int]:
        return self.get_vocab()

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: id for id, token in self._backend.get_added_tokens_decoder().items()}

    def __call__(
        self,
        text: str | list[str],
        add_special_tokens: bool = True,
        return_tensors: str | None = None,
        *,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        padding: bool | str = False,
        padding_side: str | None = None,
        pad_to_multiple_of: int | None = None,
        return_attention_mask: bool | None = None,
        return_token_type_ids: bool | None = None,
        **others: Any,
    ) -> Encoding:
        if isinstance(add_special_tokens, str | list):  # Transformers takes a second text there
            others["text_pair"] = add_special_tokens
        for name in (name for name, value in others.items() if value):
            raise InvalidInputError(f"This tokenizer does not take {name}: {REMEDY}.", name)
        truncation = False if truncation is None and padding not in NO_PADDING else truncation
        texts = [text] if isinstance(text, str) else text
        rows = [self.encode(item, add_special_tokens, None, truncation, max_length) for item in texts]
        given = {"input_ids": rows}
        if return_token_type_ids:
            given["token_type_ids"] = [[0] * len(ids) for ids in rows]
        options = padding, max_length, pad_to_multiple_of, padding_side, return_attention_mask, return_tensors
        fields = self.pad(given, *options)
        if return_tensors is None and isinstance(text, str):
            return Encoding({name: value[0] for name, value in fields.items()})
        return fields

    def pad(
        self,
        encoded_inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        return_attention_mask: bool | None = None,
        return_tensors: str | None = None,
    ) -> Encoding:
        """Pads one text's encoding, a list of such, or one encoding whose fields have a row for each text."""
        if not isinstance(encoded_inputs, Mapping):
            names = encoded_inputs[0] if encoded_inputs else ["input_ids"]
            encoded_inputs = {name: [own[name] for own in encoded_inputs] for name in names}
        elif len(first := encoded_inputs.get("input_ids", ())[:1]) and np.ndim(first[0]) == 0:
            options = padding, max_length, pad_to_multiple_of, padding_side, return_attention_mask, return_tensors
            return Encoding({name: rows[0] for name, rows in self.pad([encoded_inputs], *options).items()})
        fillers = {"input_ids": self.pad_token_id, "token_type_ids": 0, "attention_mask": 0}
        fields = {
            checks.choice("each field to pad", name, fillers): [checks.items(name, row, "integers") for row in rows]
            for name, rows in encoded_inputs.items()
        }
        if return_attention_mask is not False:
            fields.setdefault("attention_mask", [[1] * len(ids) for ids in fields["input_ids"]])
        if checks.choice("padding", padding, (*NO_PADDING, True, "longest", "max_length")) not in NO_PADDING:
            if self.pad_token_id is None:
                raise InvalidInputError("This tokenizer has no pad_token: set it, perhaps to eos_token.", "padding")
            length = max(map(len, fields["input_ids"]), default=0)
            if padding == "max_length" and (max_length or self.model_max_length < NO_LIMIT):
                length = max_length or self.model_max_length
            shape = length + -length % (pad_to_multiple_of or 1), padding_side or self.padding_side
            fields = {name: padded(rows, fillers[name], *shape) for name, rows in fields.items()}
        if return_tensors is None:
            return Encoding(fields)
        return Encoding({name: as_tensor(rows, return_tensors) for name, rows in fields.items()})

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False, **options: Any) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **options) for ids in sequences]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).tokens)

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        found = self._backend.token_to_id(tokens)
        return self.unk_token_id if found is None else found

    def convert_ids_to_tokens(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, int):
            return self._backend.id_to_token(ids)
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self._backend.id_to_token(id) for id in map(int, ids) if id not in skipped]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def __await__(self) -> Generator[None, None, Self]:
        """Programs for older releases of vLLM await an asynchronous engine's `get_tokenizer`."""
        yield from ()
        return self

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # a property has failed, and will say why
                return object.__getattribute__(self, name)
            raise AttributeError(f"This tokenizer has no {name}: {REMEDY}.")
