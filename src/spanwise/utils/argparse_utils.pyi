# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.compat.arguments import FlexibleArgumentParser as FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
