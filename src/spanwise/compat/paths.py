"""The table of vLLM's import paths. Each also has a `.pyi` stub at that path, since type checkers run no importer.

A stub holds exactly `exports_source(path)`, which tests/test_compat.py checks.
"""

_ASYNC_LLM = "spanwise.async_llm:AsyncLLM"
_REQUEST_LOGGER = "spanwise.engine.request_logger:RequestLogger"

EXPORTS = {
    "spanwise.engine.arg_utils": {
        "AsyncEngineArgs": "spanwise.options:AsyncEngineArgs",
        "EngineArgs": "spanwise.options:EngineArgs",
    },
    "spanwise.engine.async_llm_engine": {"AsyncLLM": _ASYNC_LLM, "AsyncLLMEngine": _ASYNC_LLM},
    "spanwise.v1.engine.async_llm": {"AsyncLLM": _ASYNC_LLM},
    "spanwise.entrypoints.logger": {"RequestLogger": _REQUEST_LOGGER},
    "spanwise.entrypoints.serve.utils.request_logger": {"RequestLogger": _REQUEST_LOGGER},
    "spanwise.entrypoints.openai.api_server": {"main": "spanwise.cli.main:main"},
}
"""For each path, the names that it exports and where each is defined, as `module:name`."""

COMMANDS = {"spanwise.entrypoints.openai.api_server": "serve"}
"""The paths that `python -m` runs, and the `spanwise` command that each stands for. They export its `main`."""

_PARENTS = {path.rsplit(".", depth)[0] for path in EXPORTS for depth in range(1, path.count("."))}
PACKAGES = _PARENTS - {"spanwise.engine"}
"""The empty packages above those paths. `spanwise.engine` is a real one."""


def exports_source(path: str) -> str:
    """The Python source that defines a path's names."""
    targets = {name: target.split(":") for name, target in EXPORTS[path].items()}
    imports = "".join(f"from {module} import {own} as {name}\n" for name, (module, own) in targets.items())
    names = ", ".join(f'"{name}"' for name in targets)
    return f"# An import path of vLLM's, from the table in spanwise/compat/paths.py.\n{imports}\n__all__ = [{names}]\n"
