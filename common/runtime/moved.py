"""Keeping a released module or name importable from its old place, as the same object.

Each package's `__init__.py` has one table. `"old": "new"` moves a module, and
`"old.name": "other.new_name"` one of its names, if that went elsewhere.
"""

import importlib
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class OldPlaces(MetaPathFinder, Loader):
    def __init__(self, package: str, table: Mapping[str, str]) -> None:
        self._package = package
        self._table = {f"{package}.{old}": f"{package}.{new}" for old, new in table.items()}
        sys.meta_path.append(self)  # last, so that a file of that name wins

    def module(self, name: str) -> ModuleType:
        """The package's `__getattr__`."""
        if f"{self._package}.{name}" not in self._table:
            raise AttributeError(f"module {self._package!r} has no attribute {name!r}")
        return importlib.import_module(f"{self._package}.{name}")

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_module = name.rpartition(".")[0] == self._package
        return ModuleSpec(name, self) if is_module and name in self._table else None

    def exec_module(self, module: ModuleType) -> None:
        old, new = module.__name__, importlib.import_module(self._table[module.__name__])
        prefix = f"{old}."
        if renamed := [key.removeprefix(prefix) for key in self._table if key.startswith(prefix)]:
            vars(module).update((k, v) for k, v in vars(new).items() if not k.startswith("__"))
            for name in renamed:
                place, _, new_name = self._table[prefix + name].rpartition(".")
                setattr(module, name, getattr(importlib.import_module(place), new_name))
        else:
            sys.modules[old] = new  # the same module, so that patching it still takes effect
