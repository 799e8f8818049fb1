"""The errors that a caller can meet."""


class InvalidInputError(ValueError):
    """A prompt, parameter or option that cannot be used. `field` names it."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class CheckpointError(ValueError):
    """A model that cannot be found, read or run."""


class EngineStoppedError(RuntimeError):
    """The engine was shut down, or lost a rank, before the request could end."""


class EngineAsleepError(RuntimeError):
    """The model was used after `sleep`, before it was woken and had all its weights again."""


def unsupported(field: str, remedy: str = "leave it out") -> InvalidInputError:
    return InvalidInputError(f"{field} is not supported: {remedy}.", field)
