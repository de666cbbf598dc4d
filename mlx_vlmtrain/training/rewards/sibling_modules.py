"""Lets a file of reward functions import the modules beside it."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class SiblingModules:
    """Imports them afresh for each run, and keeps them apart, since two folders may each have a helper.py."""

    def __init__(self, folder: Path) -> None:
        importlib.invalidate_caches()
        self._folder = folder
        self._names = {file.stem for file in folder.glob("*.py")} - {*sys.stdlib_module_names, "__main__"}
        # A package that is loaded already, such as this one in its own checkout, stays as it is.
        self._packages = {path.name for path in folder.glob("*") if path.is_dir()} - sys.modules.keys()
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Makes them importable for a while, as they are for a script in that folder."""
        hidden, skips_bytecode = self._take(), sys.dont_write_bytecode
        sys.modules.update(self._modules)
        sys.path.insert(0, str(self._folder))
        sys.dont_write_bytecode = True  # which would outlive an edit within the same second
        try:
            yield
        finally:
            sys.dont_write_bytecode = skips_bytecode
            if str(self._folder) in sys.path:
                sys.path.remove(str(self._folder))
            self._modules = self._take()
            sys.modules.update(hidden)

    def _take(self) -> dict[str, ModuleType]:
        """Takes them out of `sys.modules`. A folder of data with the name of an installed package does not count."""
        paths = {name: getattr(sys.modules.get(name), "__path__", ()) for name in self._packages}
        own = self._names | {name for name, path in paths.items() if str(self._folder / name) in path}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in own}
