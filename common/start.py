"""Where a task lies, and making its folder a package, whatever it is called."""

import contextlib
import gc
import importlib
import importlib.util
import re
import sys
from pathlib import Path

COMMON = Path(__file__).resolve().parent
ROOT = Path(__file__).absolute().parents[1].resolve()  # common/ itself may be a link


def package_of(script: str | Path) -> str:
    """Import the folder of a script that was started by path, and return the package's name."""
    gc.set_threshold(100_000)  # by default, collections take a fifth of the imports' time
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


def set_up_task(package: str) -> None:
    """For a task's `__init__.py`: `import my_loss` finds its file even without a script."""
    if not __name__.startswith("vision_recipes."):  # the built package adds no names to a program
        sys.path += [folder for folder in sys.modules[package].__path__ if folder not in sys.path]


def place_of(folder: Path) -> Path:
    """A task's path from the root, such as exp/mine. Any other folder goes by its name."""
    is_placed = folder.is_relative_to(ROOT) and (folder / "_start.py").exists()
    return folder.relative_to(ROOT) if is_placed else Path(folder.name)


def source_folder(config: type) -> Path | None:
    """Where these options are written, or their base. A notebook's own have no folder."""
    for kind in config.__mro__:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if file and Path(file).is_file() and Path(file).resolve().parent != COMMON:
            return Path(file).resolve().parent
    return None


def task_folder(config: type) -> Path:
    return source_folder(config) or Path.cwd()
