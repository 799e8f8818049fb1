"""What the engine tells a front end that keeps statistics."""

from spanwise.engine.request import Request


class Observer:
    """Called on the engine's thread, before the outputs of the step are delivered."""

    def started(self, request: Request) -> None:
        """The request is in a step for the first time."""

    def generated(self, request: Request, tokens: int, previous_time: float | None) -> None:
        """`previous_time` is when it last had a token, if it has had one."""

    def speculated(self, guessed: int, accepted: int) -> None:
        """A step checked one sequence's guesses, of which the first `accepted` were right."""

    def finished(self, request: Request) -> None: ...
