"""What a Transformers tokenizer class implies, where a checkpoint names one and its files do not say the rest."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import pre_tokenizers

from spanwise.prompts.tokenizers.splitting import SPLITTINGS

BYTE_LEVEL_FILE, WORDPIECE_FILE, SENTENCEPIECE_FILE = "vocab.json", "vocab.txt", "tokenizer.model"
FAIRSEQ_FILE = "sentencepiece.bpe.model"


class TokenizerClass(NamedTuple):
    """The defaults of one of Transformers' tokenizer classes."""

    vocabulary_file: str | None = None
    """The file that the tokenizer is built from when there is no tokenizer.json."""
    tokens: Mapping[str, str] = {}
    """The default special tokens, by name."""
    frame: str | None = None
    """How an encoder's text lies between its CLS and SEP tokens: as "bert" or as "roberta" has it."""
    nfc: bool = False
    pre_tokenizer: Callable[[], Any] = lambda: pre_tokenizers.ByteLevel(add_prefix_space=False)
    """How a byte-level vocabulary splits a text into words."""


def _tokens(**tokens: str) -> dict[str, str]:
    return {f"{name}_token": token for name, token in tokens.items()}


def _individual_digits() -> Any:
    return pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)])


_END = "<|endoftext|>"
_GPT2 = _tokens(bos=_END, eos=_END, unk=_END)
_QWEN = _tokens(eos=_END, unk=_END, pad=_END)
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _tokens(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
_COHERE = _tokens(
    bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", unk="<UNK>", sep="<SEP>", pad="<PAD>", cls="<CLS>",
    mask="<MASK_TOKEN>",
)  # fmt: skip
_GEMMA = _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")

PLAIN = TokenizerClass()
"""Any other class, whose tokenizer.json is used as it stands."""
BERT = TokenizerClass(WORDPIECE_FILE, _BERT, "bert")
LLAMA = TokenizerClass(SENTENCEPIECE_FILE, _tokens(bos="<s>", eos="</s>", unk="<unk>"))
_BY_NAMES = {
    "GPT2 CodeGen": TokenizerClass(BYTE_LEVEL_FILE, _GPT2),
    "GPTNeoX": TokenizerClass(BYTE_LEVEL_FILE, _GPT2 | _tokens(pad="<|padding|>"), nfc=True),
    "Qwen2": TokenizerClass(BYTE_LEVEL_FILE, _QWEN, nfc=True, pre_tokenizer=SPLITTINGS["qwen2"].pre_tokenizer),
    "Qwen3_5": TokenizerClass(BYTE_LEVEL_FILE, _QWEN, nfc=True, pre_tokenizer=SPLITTINGS["qwen35"].pre_tokenizer),
    "Cohere": TokenizerClass(BYTE_LEVEL_FILE, _COHERE, nfc=True, pre_tokenizer=_individual_digits),
    "Roberta Bart Longformer": TokenizerClass(BYTE_LEVEL_FILE, _ROBERTA, "roberta"),
    "Bert DistilBert Electra MobileBert SqueezeBert ConvBert": BERT,
    "MPNet": TokenizerClass(WORDPIECE_FILE, _ROBERTA | _tokens(unk="[UNK]"), "roberta"),
    "XLMRoberta": TokenizerClass(FAIRSEQ_FILE, _ROBERTA, "roberta"),
    "Llama": LLAMA,
    "Gemma": TokenizerClass(SENTENCEPIECE_FILE, _GEMMA),
}
CLASSES = {f"{stem}Tokenizer": kind for stems, kind in _BY_NAMES.items() for stem in stems.split()}

_MODEL_TYPES = {
    "GPT2": "gpt2 codegen dbrx gpt_bigcode gpt_neo gptj jais2 opt phi starcoder2",
    "GPTNeoX": "gpt_neox olmo olmoe",
    "Qwen2": "qwen2 qwen2_moe qwen3 qwen3_moe",
    "Cohere": "cohere cohere2",
    "Roberta": "roberta",
    "Bert": "bert distilbert nomic_bert",
    "MPNet": "mpnet",
    "XLMRoberta": "xlm-roberta",
    "Gemma": "gemma gemma2 gemma3 gemma3_text",
}
DEFAULT_CLASSES = {kind: f"{stem}Tokenizer" for stem, kinds in _MODEL_TYPES.items() for kind in kinds.split()}
"""The class of each `model_type`, for a checkpoint that names none."""

TRUSTS_TOKENIZER_JSON = {
    *("ernie4_5", "ernie4_5_moe", "flex_olmo", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "gpt_bigcode", "granite"),
    *("granitemoe", "granitemoeshared", "hyperclovax", "internlm3", "minicpm3", "minimax_m2", "ministral"),
    *("ministral3", "mistral", "mixtral", "modernbert", "nemotron", "olmo2", "olmo3", "persimmon", "phi3", "phimoe"),
    *("smolvlm", "stablelm"),
}
"""The model types whose checkpoints are known to name a wrong class, which Transformers then disregards."""

WORD_SEGMENTERS = {f"{stem}Tokenizer" for stem in ("BertJapanese", "RoFormer", "Phobert", "Bertweet")}
"""The classes whose vocab.txt looks like BERT's, but which cut text up with code of their own."""


def class_name(settings: dict[str, Any], config: dict[str, Any]) -> str:
    """The tokenizer's class, from tokenizer_config.json's `settings` or else the model's `config`. It may be empty."""
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(named or DEFAULT_CLASSES.get(config["model_type"], "")).removesuffix("Fast")
