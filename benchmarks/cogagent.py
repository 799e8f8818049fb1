"""Answers one screenshot with the full-size CogAgent-9B configuration, on random weights in int8."""

import resource
import time
from pathlib import Path

from PIL import Image

from spanwise import LLM, SamplingParams
from spanwise.cogagent import write_prompt
from spanwise.utils.files import read_json

TINY = Path(__file__).parent.parent / "tests" / "data" / "glm4v-tiny"  # for its tokenizer and its other settings
VISION = {"num_hidden_layers": 63, "hidden_size": 1792, "num_heads": 16, "intermediate_size": 15360, "image_size": 1120}
FULL_SIZE = {
    **{"num_layers": 40, "hidden_size": 4096, "ffn_hidden_size": 13696, "num_attention_heads": 32, "kv_channels": 128},
    **{"padded_vocab_size": 151552, "seq_length": 8192, "dtype": "bfloat16"},
    "vision_config": read_json(TINY / "config.json")["vision_config"] | VISION,
}

if __name__ == "__main__":
    began = time.time()
    llm = LLM(TINY, hf_overrides=FULL_SIZE, load_format="dummy", quantization="int8", max_model_len=4096)
    print(f"Loaded in {time.time() - began:.0f} s", flush=True)
    screenshot = Image.effect_noise((1920, 1080), 64).convert("RGB")
    prompt = {"prompt": write_prompt("Open the settings."), "multi_modal_data": {"image": screenshot}}
    (result,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True), use_tqdm=False)
    times, tokens = result.metrics, len(result.outputs[0].token_ids)
    print(
        f"{len(result.prompt_token_ids)} positions, then a token at {times.first_token_time - times.arrival_time:.0f} s"
    )
    print(f"{tokens} tokens, {(times.last_token_time - times.first_token_time) / (tokens - 1):.2f} s each")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
