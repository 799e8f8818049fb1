"""Prompts with images in every kind of request, under each pressure, against a plain engine with no cache."""

import numpy as np
from PIL import Image

from tests.support import matrix
from tests.support.tiny import greedy, held_blocks, load, random_ids, run, seeded, trace

CONDITIONS = matrix.CONDITIONS | {
    "own int4 copy": {"speculative_config": {"method": "self", "disable_by_batch_size": 99}},
}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


class ImageMatrix:
    def __init__(self, checkpoint, wide, ids=None, **options):
        """`wide` is an image that takes 20 to 40 positions, and `ids` are at least 60 tokens of plain text."""
        self._checkpoint, self._options, ids = checkpoint, options, ids or random_ids(60)
        self.plain = load(checkpoint, max_model_len=256, enable_prefix_caching=False, **options)
        tall = Image.frombytes("RGB", wide.size[::-1], wide.tobytes())  # the same bytes
        few, rows = {"allowed_token_ids": ids[:3], "logprobs": 1}, self.plain.embed_tokens(ids[:5])
        pairs = [
            ([ids[:9], wide, ids[9:30], tall, ids[30:50]], greedy(30, prompt_logprobs=0, **few)),
            ([ids[:9], tall, ids[9:30]], seeded(30, n=3, **few)),
            ([ids[:9], wide, ids[40:60]], greedy(20, use_beam_search=True, best_of=3, n=2, logprobs=0)),
            ([rows, wide, rows], greedy(20, hidden_states="all", hidden_layers=[1, -1], **few)),
            ([wide, tall], seeded(20, hidden_states="all", **few)),
            ([ids[:20]], greedy(50, **few)),
            ([ids[:3], tall, ids[3:9]], greedy(40, logprobs=0, frequency_penalty=0.2)),
        ]
        self._prompts, self._params = [{"parts": parts} for parts, _ in pairs], [params for _, params in pairs]
        self._expected = [trace(run(self.plain, *pair)) for pair in zip(self._prompts, self._params, strict=True)]

    def check(self, condition):
        """Twice, so that the second pass meets a warm cache."""
        options, drafted = dict(CONDITIONS[condition]), []
        if condition == "draft model":
            options["speculative_config"] = options["speculative_config"] | {"model": self._checkpoint}
        llm = load(self._checkpoint, **{"max_num_batched_tokens": 18, "max_model_len": 256} | self._options | options)
        llm._engine.stat_logger.speculated = lambda count, right: drafted.append(count)
        for _ in range(2):
            results = llm.generate(self._prompts, self._params, use_tqdm=False)
            assert list(map(trace, results)) == self._expected
        assert held_blocks(llm) == 0
        assert (llm._engine.scheduler.preemptions > 0) == (condition == "preempted")
        assert condition == "preempted" or results[0].num_cached_tokens > 80
        assert bool(drafted) == ("speculative_config" in options)
