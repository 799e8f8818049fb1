"""GLM-4's tokenizer, which is a tiktoken file, and its chat format, which is code and not a Jinja template."""

import base64
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, processors

from spanwise.core.errors import CheckpointError
from spanwise.prompts.tokenizers.files import BYTE_OF
from spanwise.prompts.tokenizers.splitting import GLM4
from spanwise.prompts.tokenizers.tokenizer import LiteralText, Tokenizer
from spanwise.utils import checks

OPENING = ("[gMASK]", "<sop>")
ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "observation": "observation",
    "tool": "observation",
}


class GlmTokenizer(Tokenizer):
    def _load(self, folder: Path, config: dict[str, Any], model_type: str, lower_case: bool) -> Any:
        path = folder / "tokenizer.model"
        try:
            model = _tiktoken_bpe(path)
            specials = {id: token["content"] for id, token in config["added_tokens_decoder"].items()}
            backend, self._ordinary = tokenizers.Tokenizer(model), tokenizers.Tokenizer(model)
            backend.add_special_tokens([specials[id] for id in sorted(specials)])
            if any(backend.token_to_id(name) != id for id, name in specials.items()):
                raise ValueError("the special tokens' ids do not follow the last ordinary token's")
            opening = [(name, backend.token_to_id(name)) for name in OPENING]
            backend.post_processor = processors.TemplateProcessing([*OPENING, "$A"], special_tokens=opening)
        except Exception as error:
            raise CheckpointError(
                f"{path} is missing, cut off, or not GLM-4's tiktoken file ({error}): download it again."
            ) from error
        backend.pre_tokenizer = self._ordinary.pre_tokenizer = GLM4.pre_tokenizer()
        backend.decoder = decoders.ByteLevel()
        return backend

    def encode_literal(self, text: str) -> list[int]:
        return list(self._ordinary.encode_batch_fast([text])[0].ids)

    def built_in_chat(self, turns: list[tuple[str, list[Any]]], add_generation_prompt: bool) -> list[Any]:
        parts: list[Any] = [self.convert_tokens_to_ids(OPENING)]
        for role, content in turns:
            parts.append(self.encode(f"<|{ROLES[checks.choice('role', role, ROLES)]}|>\n", add_special_tokens=False))
            for part in sorted(content, key=lambda part: part is not None):  # the image comes first
                parts.append(LiteralText(self.checked_text(part)) if isinstance(part, str) else part)
        return [*parts, self.convert_tokens_to_ids(["<|assistant|>"] * add_generation_prompt)]


def _tiktoken_bpe(path: Path) -> Any:
    """Builds a BPE model from a tiktoken file.

    tiktoken merges whichever neighbours make the token with the lowest id, so every split of a token is a merge rule.
    """
    spelling = {byte: character for character, byte in BYTE_OF.items()}
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ids = {base64.b64decode(token).decode("latin-1").translate(spelling): int(id) for token, id in lines}
    merges = [
        (token[:at], token[at:])
        for token in sorted(ids, key=ids.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ids and token[at:] in ids
    ]
    return models.BPE(ids, merges, ignore_merges=True)
