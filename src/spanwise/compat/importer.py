"""An import hook that serves the modules listed in `paths`. Importing `spanwise` installs it."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

from spanwise.compat.paths import COMMANDS, EXPORTS, MIRRORED, PACKAGES, exports_source

_MAIN = '\nif __name__ == "__main__":\n    import sys\n\n    sys.exit(main([*{command!r}, *sys.argv[1:]]))\n'
_SUBMODULES = f"import {__name__} as _importer\n__getattr__ = lambda name: _importer.submodule(__name__, name)\n"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDERS = {"spanwise": _PACKAGE, "vllm": os.path.join(_PACKAGE, "compat", "site", "vllm")}


class VllmPathImporter:
    """A finder and loader. It makes each module from source, since `python -m` asks a loader for code to run."""

    def __init__(self) -> None:
        self.roots: set[str] = set()
        """The top-level packages that it serves paths under."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, _, own = name.partition(".")
        if root not in self.roots or not (root == "vllm" if own in MIRRORED else own in EXPORTS or own in PACKAGES):
            return None
        spec = ModuleSpec(name, self, origin=_location(name) + ".pyi")  # type: ignore[arg-type]
        spec.has_location = True
        if own in PACKAGES:
            spec.submodule_search_locations = [_location(name)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make the module object."""

    def exec_module(self, module: ModuleType) -> None:
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> CodeType:
        return compile(self.get_source(name), _location(name) + ".pyi", "exec")

    def get_source(self, name: str) -> str:
        path = name.partition(".")[2]
        if path in MIRRORED:  # a package's own submodules are not vLLM's
            real = _SUBMODULES if path in PACKAGES else f"from spanwise.{path} import *\n"
            return f"{real}{exports_source(MIRRORED[path])}del __all__\n"
        source = exports_source(EXPORTS.get(path, {})) + (_SUBMODULES if path in PACKAGES else "")
        return source + _MAIN.format(command=COMMANDS[path]) if path in COMMANDS else source


_IMPORTER = VllmPathImporter()


def install(root: str = "spanwise") -> None:
    """Puts the hook first. Any later, Python would take the stubs' folders for namespace packages."""
    _IMPORTER.roots.add(root)
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


def submodule(package: str, name: str) -> ModuleType:
    """A package's `__getattr__`. Importing vLLM imports its modules too, so scripts reach them as attributes."""
    if _IMPORTER.find_spec(f"{package}.{name}") is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}, as Spanwise has no counterpart")
    return import_module(f"{package}.{name}")


def _location(name: str) -> str:
    """Where a module of this name would lie in the installed package, without a suffix."""
    root, *parts = name.split(".")
    return os.path.join(_FOLDERS[root], *parts)
