"""Draws what each layer would predict at each position, beside one head's attention map, into inside.png."""

import sys

import torch
from PIL import Image, ImageDraw, ImageFont

from spanwise import LLM, SamplingParams

PROMPT = "Rome is in Italy. Paris is in"
LAYERS, MAPPED_LAYER = [8, 16, 22, 24, 26, 28, 29], 24
WIDTH, HEIGHT, LEFT, TOP = 78, 32, 90, 70
FONT = ImageFont.load_default(14)

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(max_tokens=0, hidden_states="all", hidden_layers=[*LAYERS, -1], attention_layers=[MAPPED_LAYER])
(result,) = llm.generate(PROMPT, params, use_tqdm=False)
(output,), tokenizer = result.outputs, llm.get_tokenizer()

# The last of the layers is the final hidden states, which have been through the norm already.
lens = [*llm.unembed(output.hidden_states[:-1], norm=True), llm.unembed(output.hidden_states[-1])]
maps = output.attentions[0]
head = int(maps[:, -1, 1:-1].amax(1).argmax())  # the one whose last row looks hardest at an earlier word

words = [tokenizer.decode([token]).strip() for token in result.prompt_token_ids]
picture = Image.new("RGB", (2 * (LEFT + WIDTH * len(words)) + 20, TOP + HEIGHT * len(lens) + 20), "white")
pen = ImageDraw.Draw(picture)


def draw_grid(left: int, title: str, rows: list[tuple[str, list[tuple[float, str]]]]) -> None:
    """Each row is a label, and a probability and a text for each position."""
    pen.text((left + LEFT, 14), title, "black", FONT)
    for column, word in enumerate(words):
        pen.text((left + LEFT + (column + 0.5) * WIDTH, TOP - 14), word, "black", FONT, "mm")
    for row, (label, cells) in enumerate(rows):
        y = TOP + row * HEIGHT
        pen.text((left + LEFT - 8, y + HEIGHT / 2), label, "black", FONT, "rm")
        for column, (chance, text) in enumerate(cells):
            x = left + LEFT + column * WIDTH
            colour = tuple(round(pale + (dark - pale) * chance) for pale, dark in ((243, 20), (247, 80), (252, 160)))
            pen.rectangle((x, y, x + WIDTH - 2, y + HEIGHT - 2), colour)
            pen.text((x + WIDTH / 2, y + HEIGHT / 2), text, "white" if chance > 0.55 else "black", FONT, "mm")


def likeliest(logits: torch.Tensor) -> list[tuple[float, str]]:
    chances, tokens = logits.softmax(-1).max(-1)
    texts = (ascii(tokenizer.decode([token]).strip(" ") or "space")[1:-1][:9] for token in tokens.tolist())
    return list(zip(chances.tolist(), texts, strict=True))


labels = [*(f"layer {layer}" for layer in LAYERS), "output"]
draw_grid(0, "Logit lens: the likeliest next token", list(zip(labels, map(likeliest, lens), strict=True)))
weights = [[(weight, f"{weight:.2f}") for weight in row[: at + 1]] for at, row in enumerate(maps[head].tolist())]
draw_grid(
    picture.width // 2 - 10, f"Attention: layer {MAPPED_LAYER}, head {head}", list(zip(words, weights, strict=True))
)
picture.save(path := sys.argv[1] if len(sys.argv) > 1 else "inside.png", optimize=True)
print(f"Saved {path}.")
