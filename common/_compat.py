"""What only serves programs that were written against a release: where things have moved.

Each package has one table, `MOVED`, whose names start below the package:

    "old": "new"                    the module has moved
    "old": "old one other"          its names are now in these modules, and it may still be one
    "module:old": "module:new"      a name has changed, or a renamed class's method
"""

import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MOVED = {
    ":OldPlaces": "_compat:OldPlaces",
    **{n: f"runtime.{n}" for n in ("allocator", "checkpointer", "curves", "history", "profiling")},
    **{n: f"runtime.{n}" for n in ("provenance", "reporter", "requirements", "resume", "scores")},
    **{n: f"runtime.{n}" for n in ("run_folder", "updates")},
    **{n: f"formats.{n}" for n in ("figures", "folders", "images", "lists", "prepared")},
    **{n: f"formats.{n}" for n in ("strings", "text", "videos")},
    **{n: f"scripts.{n}" for n in ("detection", "export", "outputs", "predicting", "preparing")},
    **{
        f"preparing.{n}": f"scripts.preparing.{n}"
        for n in ("engine", "jobs", "packs", "plan", "tables")
    },
    **dict.fromkeys(("board", "wandb_board", "runtime.boards"), "runtime.loggers"),
    **dict.fromkeys(("cache", "tables"), "files"),
    **dict.fromkeys(("flags", "recipes"), "config"),
    **dict.fromkeys(("launcher", "ranks", "slurm", "stopping"), "cluster"),
    **dict.fromkeys(("checkpoint", "weights", "timm_models"), "checkpoint weights tuning encoders"),
    "precision": "precision sync_bn",
    "formats.ledger": "formats.source_records",
    "optimizers": "optimizers weights tuning",
    "options": "options scripts.options",
    "progress": "runtime.progress logs",
    "results": "results scripts.outputs",
    "roc": "roc scripts.plots",
    "runtime.feeds": "runtime.loaders",
    "runtime.moved": "_compat",
    "sampler": "data",
    "colors:turn_hue": "_compat:turn_hue",
    "encoders:timm_model": "_compat:timm_model",
    "cluster:leave_last_words": "cluster:send_exit_message",
    "cluster:leave_status": "cluster:send_status",
    "cluster:sign_in": "cluster:register_rank",
    "cluster:sign_out": "cluster:unregister_rank",
    "distributed:alone": "distributed:single_process",
    "distributed:Ballot": "distributed:AsyncFlags",
    "distributed:Ballot.cast": "distributed:AsyncFlags.reduce",
    "formats.archives.layout:Unfolding": "formats.archives.layout:ArchiveLister",
    "formats.figures:literal": "formats.figures:escape_math",
    "formats.names:is_litter": "formats.names:is_hidden",
    "formats.prepared:claim_folder": "formats.prepared:record_settings",
    "formats.source_records:Ledger": "formats.source_records:SourceRecords",
    "launcher:VARIABLE": "cluster:LAUNCHER_VARIABLE",
    "launcher:asks_to_stop": "cluster:launcher_asks_to_stop",
    "launcher:is_present": "cluster:has_launcher",
    "runtime.loaders:Feeds": "runtime.loaders:Loaders",
    "runtime.loaders:in_step": "runtime.loaders:zip_steps",
    "runtime.loggers:Board": "runtime.loggers:TensorBoardLogger",
    "runtime.loggers:WandbBoard": "runtime.loggers:WandbLogger",
    "workers:Crew": "workers:WorkerPool",
    "workers:Crew.end": "workers:WorkerPool.kill",
    "workers:Crew.hire": "workers:WorkerPool.watch",
    "workers:Crew.whose_turn": "workers:WorkerPool.next_worker",
}


class AliasLoader(SourceFileLoader):
    """Gives another module itself, so that patching either name takes effect."""

    def __init__(self, real: str) -> None:
        super().__init__(real, "")

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # or a circular import would get this empty one
        sys.modules[module.__name__] = importlib.import_module(self.name)


class Moves:
    """Keeps a package's released modules and names importable from their old places."""

    def __init__(self, package: str, table: Mapping[str, str]) -> None:
        self._prefix, self._table = f"{package}.", table
        self._renames_in = {old.partition(":")[0] for old in table if ":" in old}
        sys.meta_path.insert(0, self)
        if package in sys.modules:
            vars(sys.modules[package]).setdefault("__getattr__", self.module)

    def module(self, name: str) -> Any:
        """The package's `__getattr__`."""
        return self._import(name) if name in self._table else self._find("", name)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        old, parent = name.removeprefix(self._prefix), name.rpartition(".")[0]
        if old == name or not (old in self._table or old in self._renames_in):
            return None
        is_moved = parent.removeprefix(self._prefix) in self._table
        file = None if is_moved else PathFinder.find_spec(name, path)
        places = self._places(old)
        if file and file.origin:  # a file of that name wins
            if old in places:
                file.loader = _WithOldNames(name, file.origin, self)
            return file
        if len(places) > 1 or old in self._renames_in:
            return ModuleSpec(name, self) if old in self._table else None  # type: ignore[arg-type]
        return ModuleSpec(name, AliasLoader(self._prefix + places[0]))

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix(self._prefix)
        vars(module)["__getattr__"] = lambda name: self._find(old, name)

    def _places(self, old: str) -> list[str]:
        return self._table.get(old, old).split()

    def _import(self, place: str) -> ModuleType:
        return importlib.import_module(self._prefix + place)

    def _find(self, old: str, name: str) -> Any:
        places = self._places(old)
        if name == "__all__" and old:  # for `import *`
            keys = [key.partition(":") for key in self._table]
            names = [new for place, _, new in keys if place in (old, *places) and "." not in new]
            names += [each for place in places for each in vars(self._import(place))]
            return [each for each in names if each[:1] not in "_"]
        for key in (f"{place}:{name}" for place in (old, *places)):
            if key in self._table:
                place, _, new = self._table[key].partition(":")
                found = getattr(self._import(place), new)
                for method in (each for each in self._table if each.startswith(f"{key}.")):
                    former, now = (
                        each.rpartition(".")[2] for each in (method, self._table[method])
                    )
                    setattr(found, former, getattr(found, now))
                return found
        for place in () if name.startswith("_") else places:
            if name in (names_there := vars(self._import(place))):
                return names_there[name]
        raise AttributeError(
            f"module {(self._prefix + old).strip('.')!r} has no attribute {name!r}"
        )


class _WithOldNames(SourceFileLoader):
    def __init__(self, name: str, path: str, moves: Moves) -> None:
        super().__init__(name, path)
        self._moves = moves

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._moves.exec_module(module)


class OldPlaces(Moves):
    """For the copies of 0.2.0's tasks, whose tables have a dot before a name."""

    def __init__(self, package: str, table: Mapping[str, str]) -> None:
        names = {
            k.replace(".", ":"): ":".join(v.rsplit(".", 1)) for k, v in table.items() if "." in k
        }
        super().__init__(package, {k: v for k, v in table.items() if "." not in k} | names)


def turn_hue(image: Any, turns: float) -> Any:
    cv2 = importlib.import_module("cv2")  # every script loads this file, even for --help
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += round(256 * turns) % 256  # a byte wraps around, as hue does
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def timm_model(name: str, pretrained: bool, size: int | None = None, **options: Any) -> Any:
    from .encoders import build_encoder

    return build_encoder(f"timm/{name}", pretrained, size, **options)
