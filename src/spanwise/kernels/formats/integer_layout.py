"""How the native kernels keep integer weights: see csrc/codes.h."""

from dataclasses import dataclass

GROUP = 32
"""The inputs that share a scale, in the integer kernels."""
SUPER_GROUP = 8
"""The groups whose byte scales share a float16 one."""

CODES = {"int8": (8, 1), "int6": (6, 2), "int5": (5, 1), "int4": (4, 1), "table4": (4, 1), "table4_by16": (4, 2)}
"""For each `Dtype` of csrc/declarations.h: the bits of a code, and the scales in a group."""
SCALE_BITS = {"int8": 8, "float16": 16, "bfloat16": 16, "float32": 32}


@dataclass(frozen=True)
class IntegerLayout:
    """The codes, scales and offsets of a quantised matrix. `dtype` is a key of `CODES`."""

    dtype: str
    scale_dtype: str = "float16"
    """Scales of int8 multiply a super scale, and then `scale_unit`."""
    offset: str = "symmetric"
    """"symmetric" for none, or else "zero_point" or "minimum", which is stored as the scale is."""
    table: tuple[int, ...] = ()
    """The value that each code stands for, if codes index a lookup table."""
    scale_unit: float = 1

    @property
    def bits(self) -> int:
        return CODES[self.dtype][0]

    @property
    def scales_per_group(self) -> int:
        """How many scales and offsets a group stores."""
        return CODES[self.dtype][1] * self.fields

    @property
    def fields(self) -> int:
        """The numbers stored for each scale: the scale itself, and its offset if there is one."""
        return 1 if self.offset == "symmetric" else 2

    @property
    def bits_per_weight(self) -> float:
        supers = 16 * self.fields / SUPER_GROUP if self.scale_dtype == "int8" else 0
        return self.bits + (self.scales_per_group * SCALE_BITS[self.scale_dtype] + supers) / GROUP

    @property
    def arithmetic(self) -> str:
        """As `Format.arithmetic`. A lookup table's values are whole bytes, so they take int8."""
        return "int8" if self.bits == 8 or self.table else "int4"
