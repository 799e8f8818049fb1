"""Every kind of request on one checkpoint, under each pressure, against a plain engine with no cache."""

import pytest

from spanwise import Steering
from spanwise.cache.specs import Recurrent
from tests.support import families
from tests.support.tiny import greedy, held_blocks, random_ids, run, seeded, trace

IDS = random_ids(150)
CONDITIONS = {
    "chunked": {"max_num_batched_tokens": 7},
    "cached": {},
    "large blocks": {"block_size": 48},
    "preempted": {"num_gpu_blocks_override": 13, "max_model_len": 200},
    "n-gram": {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1, "disable_by_batch_size": 99}},
    "draft model": {"speculative_config": {"disable_by_batch_size": 99}},
    "eager": {"enforce_eager": True},
}

FOR_A_FAMILY = [
    pytest.param(name, marks=[] if name in ("preempted", "n-gram") else pytest.mark.slow) for name in CONDITIONS
]
"""Those two chunk their prompts and use the prefix cache too."""


class Matrix:
    def __init__(self, checkpoint):
        """The plain engine's context is no longer than a step, so it frees no window."""
        self.checkpoint, few = checkpoint, {"allowed_token_ids": IDS[:3], "logprobs": 1}
        self.plain = families.start(
            checkpoint, max_num_batched_tokens=256, max_model_len=256, enable_prefix_caching=False
        )
        assert not any(hasattr(spec, "size") for spec, _ in self.plain._engine.capacity.layout.groups)
        edits = [Steering(self.plain.embed_tokens(IDS[:1]), 1, 3, positions="output")]
        specs = self.plain._engine.runner.loaded.shape.layer_specs
        attending = [layer for layer, spec in enumerate(specs) if not isinstance(spec, Recurrent)]
        maps = {"attention_layers": attending, "attention_last": 4} if attending else {}
        pairs = [
            (IDS, greedy(40, prompt_logprobs=0, **few)),
            ({"prompt_embeds": self.plain.embed_tokens(IDS[:70])}, seeded(30, n=3, **few)),
            (IDS[:64], greedy(20, use_beam_search=True, best_of=3, n=2, logprobs=0)),
            (IDS[:100] + IDS[:9], greedy(20, hidden_states="all", hidden_layers=[1, -1], **few)),
            (IDS[:100] + IDS[9:30], seeded(20, hidden_states="all", **few)),
            (IDS[:1], greedy(50, **few)),
            (IDS[5:30], greedy(40, logprobs=0, frequency_penalty=0.2)),  # a draft model is right until it is penalised
            (IDS[:40], greedy(20, steering=edits, latent_steps=10, **maps, **few)),
            (IDS[:50], seeded(20, n=2, guidance_scale=2, negative_prompt=IDS[:90], **few)),
        ]
        self.prompts, self.params = zip(*pairs, strict=True)
        self.expected = [trace(run(self.plain, *pair)) for pair in pairs]

    def check(self, condition):
        """Twice, so that the second pass meets a warm cache. Gives the engine."""
        options, accepted = dict(CONDITIONS[condition]), []
        if condition == "draft model":
            options["speculative_config"] = options["speculative_config"] | {"model": self.checkpoint}
        llm = families.start(self.checkpoint, **{"max_num_batched_tokens": 40} | options)
        llm._engine.stat_logger.speculated = lambda drafted, right: accepted.append((drafted, right))
        for _ in range(2):
            results = llm.generate(list(self.prompts), self.params, use_tqdm=False)
            assert list(map(trace, results)) == self.expected
        assert held_blocks(llm) == 0
        assert (llm._engine.scheduler.preemptions > 0) == (condition == "preempted")
        assert condition == "preempted" or results[0].num_cached_tokens == 144
        if "speculative_config" in options:
            assert 0 < sum(right for _, right in accepted) < sum(drafted for drafted, _ in accepted)
        return llm
