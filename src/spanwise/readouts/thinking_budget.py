"""Ends a model's reasoning when it has taken `thinking_token_budget` tokens."""

from collections.abc import Callable, Mapping


class ThinkingBudget:
    """Forces the closing marker of reasoning that is still open. It has no state, so forks share it."""

    def __init__(
        self,
        budget: int,
        markers: Mapping[str, str],
        encode: Callable[[str], list[int]],
        decode: Callable[[list[int]], str],
    ) -> None:
        """`markers` is `SamplingParams.reasoning_markers`."""
        markers = {"": markers[""]} if "" in markers else markers
        self._ends = [(start, end, budget + len(encode(start)), encode(end)) for start, end in markers.items()]
        self._decode = decode

    def forced_token(self, output_ids: list[int]) -> int | None:
        """The next token of the closing marker if the budget is spent, and otherwise None."""
        for opening, closing, length, closing_ids in self._ends:
            if 0 <= (written := len(output_ids) - length) < len(closing_ids):
                text = self._decode(output_ids[:length]).lstrip()  # a marker can be tokenised in many ways
                if text.startswith(opening) and closing not in text:
                    rest = _unwritten(closing_ids, output_ids[:length])
                    return rest[written] if written < len(rest) else None
        return None


def _unwritten(closing_ids: list[int], output_ids: list[int]) -> list[int]:
    """What remains of a closing marker that the model may have begun itself."""
    counts = range(len(closing_ids) - 1, 0, -1)
    return closing_ids[next((count for count in counts if output_ids[-count:] == closing_ids[:count]), 0) :]
