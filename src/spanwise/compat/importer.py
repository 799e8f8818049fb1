"""An import hook that serves the modules listed in `paths`. Importing `spanwise` installs it."""

import os
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

from spanwise.compat.paths import COMMANDS, EXPORTS, PACKAGES, exports_source

_MAIN = '\nif __name__ == "__main__":\n    import sys\n\n    sys.exit(main([{command!r}, *sys.argv[1:]]))\n'


class VllmPathImporter:
    """A finder and loader. It makes each module from source, since `python -m` asks a loader for code to run."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in PACKAGES:
            spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
            spec.submodule_search_locations = [_location(name)]
            return spec
        if name in EXPORTS:
            spec = ModuleSpec(name, self, origin=_location(name) + ".pyi")  # type: ignore[arg-type]
            spec.has_location = True
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make the module object."""

    def exec_module(self, module: ModuleType) -> None:
        exec(self.get_code(module.__name__), vars(module))

    def get_code(self, name: str) -> CodeType:
        return compile(self.get_source(name), _location(name) + ".pyi", "exec")

    def get_source(self, name: str) -> str:
        source = exports_source(name) if name in EXPORTS else ""
        return source + _MAIN.format(command=COMMANDS[name]) if name in COMMANDS else source


_IMPORTER = VllmPathImporter()


def install() -> None:
    """Puts the hook first. Any later, Python would take the stubs' folders for namespace packages."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


def _location(name: str) -> str:
    """Where a module of this name would lie in the installed package, without a suffix."""
    package = os.path.dirname(os.path.dirname(__file__))
    return os.path.join(package, *name.split(".")[1:])
