"""How byte-level vocabularies split a text into words. A GGUF file holds only the name of its pattern."""

from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, in which a word is a run of letters."""
    return rf"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    """GPT-4o's pattern, in which a capital starts a new word."""
    first, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{first}{upper}*{lower}+{ending}|{first}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


class Splitting(NamedTuple):
    """A pre-tokenizer's patterns, with what its vocabularies do unless the file says otherwise."""

    patterns: tuple[str, ...]
    """Each splits the pieces that the last one left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken with no merging."""
    adds_bos: bool = False
    nfc: bool = False

    def pre_tokenizer(self) -> Any:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


GLM4 = Splitting((_by_letters(THREE_DIGITS),), whole_words=True)
_BY_NAMES = {
    "gpt-2 phi-2 roberta-bpe": Splitting((GPT2,)),
    "mpt olmo modern-bert": Splitting((GPT2,), nfc=True),
    "smollm starcoder refact command-r": Splitting((DIGIT, GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": GLM4._replace(adds_bos=True),
    "dbrx smaug-bpe": Splitting(GLM4.patterns),
    "glm4 chatglm-bpe": GLM4,
    "qwen2 deepseek-r1-qwen": Splitting((_by_letters(DIGIT),), nfc=True),
    "qwen35": Splitting((_by_letters(DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "gpt-4o llama4": Splitting((_by_case(THREE_DIGITS, f"{CONTRACTION}?"),)),
    "tekken pixtral": Splitting((_by_case(DIGIT),), whole_words=True, adds_bos=True),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", DIGIT)),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
"""The splitting for each value of `tokenizer.ggml.pre`."""
