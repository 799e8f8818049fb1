"""Tiny random checkpoints, and what Transformers makes of them."""

import functools

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from spanwise import LLM, SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The keeper climbed the stairs each night and wrote the weather in a book. "
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)
BOS, EOS, VOCABULARY, WIDTH = 1, 2, 330, 72
CONFIG = {
    "vocab_size": VOCABULARY,  # wider than the tokenizers, and no multiple of any vector
    "hidden_size": WIDTH,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def save_model(folder, dtype=torch.float32, shard_size="1GB", **config):
    """Saves a random Llama, and returns it in float32."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG | config)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def save_tokenizer(folder, backend, **options):
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        **{"chat_template": TEMPLATE} | options,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def byte_level_tokenizer():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator([STORY * 3, "太阳 太阳系"], trainer)
    return backend


def sentencepiece_tokenizer():
    """Llama 2's kind: a word's space is part of its token, and is dropped at the start of a text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@functools.cache
def real_reference():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).requires_grad_(False)
    return model, transformers.AutoTokenizer.from_pretrained(SMOL)


def load(folder, **options):
    return LLM(folder, **{"dtype": "float32", "kv_cache_memory_bytes": 8 << 20} | options)


def random_ids(count, seed=0):
    return torch.randint(3, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def greedy(max_tokens=8, **options):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | options)


def seeded(max_tokens=8, **options):
    return SamplingParams(**{"seed": 7, "max_tokens": max_tokens, "ignore_eos": True} | options)


def script(ids):
    """A logits processor that makes the model say these tokens."""

    def force(output_ids, logits):
        logits[ids[len(output_ids)]] = 1e9
        return logits

    return force


def run(llm, prompt, params, **options):
    (result,) = llm.generate([prompt], params, use_tqdm=False, **options)
    return result


def tokens(result):
    return result.outputs[0].token_ids


def prompt_scores(result):
    pairs = zip(result.prompt_logprobs, result.prompt_token_ids, strict=True)
    return [entry and entry[token].logprob for entry, token in pairs]


def trace(result):
    """All of a result that must be bit-identical."""

    def listed(tensor):
        return None if tensor is None else tensor.tolist()

    outputs = [
        (output.token_ids, output.logprobs, listed(output.hidden_states), listed(output.attentions))
        for output in result.outputs
    ]
    return result.prompt_logprobs, outputs


def held_blocks(llm):
    return llm._engine.scheduler.pool.held


def reference_logits(model, ids):
    return model(torch.tensor([ids])).logits[0]


def reference_scores(model, ids):
    return [None, *reference_logits(model, ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()]


def reference_greedy(model, ids, count, adjust=lambda output, logits: logits):
    output = []
    for _ in range(count):
        output.append(int(adjust(output, reference_logits(model, ids + output)[-1]).argmax()))
    return output
