"""Making a task's folder a package, whatever it is called and wherever it lies."""

import contextlib
import importlib
import importlib.util
import re
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from ._compat import AliasLoader, Moves

ROOT = Path(__file__).absolute().parents[1].resolve()  # common/ itself may be a link
_IMPORT_SYSTEM = re.compile(r"^<frozen importlib|importlib.(__init__|util)\.py$")


def package_of(script: str | Path) -> str:
    """Import the folder of a script that was started by path, and return the package's name."""
    folder = Path(script).resolve().parent
    # They go last, so that no copy and none of its files hides a library of the same name.
    ours = [str(ROOT), str(folder)]
    sys.path[:] = [*(place for place in sys.path if place not in ours), *ours]
    name = ".".join(place_of(folder).parts)
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(name)) and spec.origin == str(folder / "__init__.py"):
            return importlib.import_module(name).__name__
    name = "task_" + re.sub(r"\W", "_", name)  # its own has a dot in it, or is a library's
    spec = importlib.util.spec_from_file_location(name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return name


def place_of(folder: Path) -> Path:
    """A task's path from the root, such as exp/mine. A release's copy has only its name."""
    is_placed = folder.is_relative_to(ROOT) and (folder / "_start.py").exists()
    return folder.relative_to(ROOT) if is_placed else Path(folder.name)


def set_up_task(package: str) -> None:
    """For a task's `__init__.py`."""
    sys.meta_path.insert(0, _Neighbours(package))
    if importlib.util.find_spec(f"{package}._compat"):
        Moves(package, importlib.import_module(f"{package}._compat").MOVED)


class _Neighbours:
    """In a task's own files, `import my_loss` means `from . import my_loss`: the same module."""

    def __init__(self, package: str) -> None:
        self._package, self._folder = package, Path(sys.modules[package].__path__[0])

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        beside = self._folder / name
        if path is None and (beside.with_name(f"{name}.py").is_file() or any(beside.glob("*.py"))):
            files = [at.f_code.co_filename for at, _ in traceback.walk_stack(sys._getframe(1))]
            importer = next(file for file in files if not _IMPORT_SYSTEM.search(file))
            if Path(importer).absolute().is_relative_to(self._folder):
                return ModuleSpec(name, AliasLoader(f"{self._package}.{name}"))
        return None
