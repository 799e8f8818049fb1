"""Asks SmolVLM two questions about one image: python describe_image.py [IMAGE]"""

import sys

from PIL import Image, ImageDraw

from spanwise import LLM, SamplingParams

if sys.argv[1:]:
    image = Image.open(sys.argv[1])
else:
    image = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).ellipse((80, 80, 320, 320), fill="red")

# One tile is many times faster than the default 17, and enough for all but fine print.
llm = LLM("HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False})
for question in ("What is in this picture?", "What is its main colour?"):
    prompt = {"prompt": question, "multi_modal_data": {"image": image}}
    (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=40), use_tqdm=False)
    print(f"{question}{result.outputs[0].text} ({result.num_cached_tokens} tokens from the cache)")
