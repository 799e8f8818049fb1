"""A tiny model with the markers of gpt-oss, Gemma 4 and Qwen3.5 as special tokens, and templates in their manner."""

from tests.support import tiny

MARKERS = [
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    *("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"),
]
HARMONY = (
    "{{ reasoning_effort }}{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('both') if m.content and m.thinking }}{% set call = m.tool_calls[0].function %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ call.name }}<|channel|>commentary json<|message|>"
    "{{ call.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
GEMMA = (
    "{{ tools | tojson if tools }}{{ 'Think.' if enable_thinking }}{% for m in messages %}<|turn>{{ m.role }}"
    "{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' if m.reasoning }}{% for call in m.tool_calls or [] %}"
    "<|tool_call>call:{{ call.function.name }}{{ '{' }}{% for key, value in call.function.arguments | dictsort %}"
    '{{ key }}:<|"|>{{ value }}<|"|>{% endfor %}}<tool_call|>{% endfor %}{{ m.content }}{% endfor %}<|turn>assistant'
)
QWEN = (
    "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    "{# <tool_call><function= #}{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
)


def save_checkpoint(folder):
    """Its files list one token that ends a reply, `<|im_end|>`, and one that must not, `<|end|>`."""
    backend = tiny.byte_level_tokenizer()
    backend.add_special_tokens(MARKERS)
    endings = [backend.token_to_id(token) for token in ("<|im_end|>", "<|end|>")]
    tiny.save_model(folder, max_position_embeddings=6000, vocab_size=backend.get_vocab_size(), eos_token_id=endings)
    tiny.save_tokenizer(folder, backend)
    return folder
