"""What mapping a scene gives besides its files."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClassArea:
    """One value of a mask, and how much of the scene has it. `square_km` is None if the scene has no CRS."""

    value: int
    """The class's value in the mask."""
    name: str
    """The class's name."""
    colour: str
    """Its colour in the mask's palette."""
    pixels: int
    """How many pixels have it."""
    square_km: float | None
    """The area of those pixels."""


@dataclass
class SceneResult:
    summary: str
    """A line that tells which bands, scale and dates were used, and which of those were guesses."""
    warnings: list[str] = field(default_factory=list)
    classes: list[ClassArea] = field(default_factory=list)
    """Each class, and then the clouds if they were masked. It is empty for an embedding task."""
    embedding: list[float] | None = None
    """For an embedding task: the mean over all dates of the patches that hold data."""
