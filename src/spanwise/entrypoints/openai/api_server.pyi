# An import path of vLLM's, from the table in spanwise/compat/paths.py.
from spanwise.cli.main import main as main

__all__ = ["main"]
