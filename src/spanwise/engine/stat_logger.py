"""The hooks through which the engine reports statistics."""

from spanwise.engine.request import Request


class StatLogger:
    """Receives the engine's events, on the engine's thread, before the step's outputs are delivered."""

    def started(self, request: Request) -> None:
        """Called when a request is scheduled for the first time."""

    def generated(self, request: Request, tokens: int, previous_time: float | None) -> None:
        """Called when a request gains `tokens` tokens. `previous_time` is when it last gained any, if it has."""

    def speculated(self, drafted: int, accepted: int) -> None:
        """Called when a step has verified one sequence's draft tokens, and accepted the first `accepted` of them."""

    def stepped(self) -> None:
        """Called at the end of each step."""

    def finished(self, request: Request) -> None:
        """Called when the last of a request's sequences has finished."""
