"""Finds stop strings in a growing text, but not within the reasoning that may open it."""

import re

from spanwise.sampling_params import SamplingParams

NOT_SPACE = re.compile(r"\S")


class StopStrings:
    def __init__(self, params: SamplingParams) -> None:
        self._stops = list(params.stop or ())
        self._held_back = 0 if params.include_stop_str_in_output else max(map(len, self._stops), default=1) - 1
        # A stop string that holds a closing marker is meant to end the reasoning.
        markers = (params.reasoning_markers or {}).items() if self._stops else ()
        self._markers = {start: end for start, end in markers if not any(end in stop for stop in self._stops)}
        self._closing: str | None = None if self._markers else ""
        """The marker that is awaited: empty if there is none, and None until the text shows whether there is one."""
        self._start: int | None = None if self._markers else 0
        """Where the answer starts, once that is known."""
        self._searched = 0

    def settled(self, text: str) -> int:
        """How many characters no stop string can cut off any more, so that they may be streamed."""
        return 0 if self._closing is None else max(0, len(text) - self._held_back)

    def find(self, text: str, applies: bool) -> tuple[int, str] | None:
        """The offset and text of the first stop string that ends in the new text. None if `applies` is False."""
        if self._start is None and not self._find_answer(text):
            return None
        start, searched, self._searched = self._start or 0, self._searched, len(text)
        places = ((text.find(stop, max(start, searched - len(stop) + 1)), stop) for stop in self._stops if applies)
        return min((place for place in places if place[0] >= 0), default=None)

    def _find_answer(self, text: str) -> bool:
        if self._closing is None:
            begun = text.lstrip()
            opening = next((start for start in self._markers if begun.startswith(start)), None)
            if opening is None:
                if not any(start.startswith(begun) for start in self._markers):
                    self._closing, self._start = "", 0
                return self._start is not None
            self._closing, self._searched = self._markers[opening], len(text) - len(begun) + len(opening)
        if self._closing:
            at = text.find(self._closing, max(0, self._searched - len(self._closing) + 1))
            if at < 0:
                self._searched = len(text)
                return False
            self._closing, self._searched = "", at + len(self._closing)
        if first := NOT_SPACE.search(text, self._searched):  # the blank line after the marker is not the answer's
            self._start = first.start()
        return self._start is not None
