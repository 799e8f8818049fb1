"""Builds llguidance's matchers, and tries a large grammar in a process of its own first.

The library recurses along references, and some patterns take it memory by the square of their length. Either would
end the engine's process, and neither can be caught.
"""

import contextlib
import marshal
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

SAFE_CHARACTERS = 8192
MAX_SECONDS, MAX_BYTES = 10, 384 << 20
STACK_BYTES = 2 << 20  # less than the engine's threads have
MAX_ITEMS_IN_ROW = 50_000  # an optional key takes four, so at the default of 2,000 a wide object fails at its brace
MASK_FUEL = 2_000_000  # ten times the default, on which a password rule with several look-aheads runs out midway

_TRIALS = threading.Semaphore(1)


class _NeverEncoding(TokenizerWrapper):
    """The library tokenises only to force a spelling, which is turned off."""

    def __call__(self, s: str) -> list[int]:
        return []


def index_tokens(pieces: list[bytes], special_ids: list[int]) -> LLTokenizer:
    """Builds llguidance's tokenizer, from the bytes of each token."""
    # The library's end token is one past the model's, so that each request may choose its own.
    tokens = SimpleNamespace(
        tokens=[*pieces, b"<end of the grammar>"],
        eos_token_id=len(pieces),
        bos_token_id=None,
        special_token_ids=[*special_ids, len(pieces)],
    )
    return LLTokenizer(_NeverEncoding(tokens), slices=LLTokenizer.json_slices())


def new_matcher(tokenizer: LLTokenizer, source: str, fuel: int = MASK_FUEL) -> LLMatcher:
    # With forcing, fixed text has one spelling in tokens, which another of the request's bans may rule out.
    grammar = f' {source}\n%llguidance {{"no_forcing": true}}\n'
    limits = LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, step_lexer_fuel=fuel, verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def compiles_within_limits(source: str, pieces: list[bytes], special_ids: list[int]) -> bool:
    """Whether compiling a grammar ends, even if with an error, within the limits on time, memory and stack."""
    if len(source) <= SAFE_CHARACTERS or os.name != "posix":
        return True
    special = set(special_ids)
    few = [piece if len(piece) == 1 or token in special else b"" for token, piece in enumerate(pieces)]  # to index fast
    with _TRIALS:
        trial = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=marshal.dumps((source, few, special_ids)),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            check=False,
        )
    if trial.returncode > 0:
        raise RuntimeError(f"A grammar's trial could not run: {trial.stderr.decode(errors='replace')[-500:]}")
    return trial.returncode == 0


def _run_trial() -> None:
    """Compiles the grammar on standard input. The system kills this process if it exceeds a limit."""
    import resource

    source, pieces, special_ids = marshal.load(sys.stdin.buffer)
    tokenizer = index_tokens(pieces, special_ids)
    for kind, most in (
        (resource.RLIMIT_CPU, MAX_SECONDS),
        (resource.RLIMIT_DATA, MAX_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (most, most))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=lambda: new_matcher(tokenizer, source).compute_bitmask()).start()


if __name__ == "__main__":
    _run_trial()
