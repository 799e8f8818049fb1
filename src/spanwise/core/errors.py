"""The errors that a caller can meet."""


class SpanwiseError(Exception):
    """The base of all Spanwise's errors."""


class InvalidInputError(SpanwiseError, ValueError):
    """A prompt, parameter or option that cannot be used. `field` names it, as does vLLM's `parameter`."""

    def __init__(
        self, message: str, field: str | None = None, *, parameter: str | None = None, value: object = None
    ) -> None:
        super().__init__(message)
        self.field = self.parameter = field or parameter
        self.value = value


class CheckpointError(SpanwiseError, ValueError):
    """A model that cannot be found, read or run."""


class EngineStoppedError(SpanwiseError, RuntimeError):
    """The engine was shut down, or lost a rank, before the request could end."""


class EngineAsleepError(SpanwiseError, RuntimeError):
    """The model was used after `sleep`, before it was woken and had all its weights again."""


def unsupported(field: str, remedy: str = "leave it out") -> InvalidInputError:
    return InvalidInputError(f"{field} is not supported: {remedy}.", field)
