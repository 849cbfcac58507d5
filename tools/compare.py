"""Compare runs: the options that differ, the best metrics, and the curves."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import json
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tyro.conf import Positional

from common.config import parse_flags
from common.errors import UserError, require
from common.files import refuse_newer_format
from common.formats.figures import save_figure
from common.formats.text import read_text
from common.logs import log
from common.metrics import format_number
from common.options import flag
from common.runtime.history import draw_curves, read_history
from common.runtime.run_folder import FORMAT_VERSION, RunFolder
from common.script import run_script
from common.scripts.outputs import check_outputs, format_columns

# These say where a run lies and how it is watched, and change nothing that it learns.
_BOOKKEEPING = {
    *("cfg", "out", "resume", "force", "anyway", "workers", "profile", "wandb"),
    *("log_every", "checkpoint_every", "checkpoint_minutes", "keep_every", "hang_minutes"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Compare runs. Those that differ only in their seed are joined: mean ± sample deviation."""

    runs: Positional[tuple[Path, ...]]
    """Run folders, or folders that hold some."""
    plot: Path = Path("compare.png")
    """Draw the curves into this file."""


class StoredRun(NamedTuple):
    name: str
    options: dict[str, Any]
    summary: dict[str, Any]
    history: list[dict[str, Any]]

    @property
    def setting(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name != "seed"}

    @property
    def metrics(self) -> dict[str, float]:
        """The best validation's; without one, the last training row's."""
        if self.summary.get("best"):
            return {f"best {name}": value for name, value in self.summary["best"].items()}
        last = self.history[-1] if self.history else {}
        return {
            f"last {last['split']} {k}": v for k, v in last.items() if k not in ("split", "epoch")
        }


def read_runs(paths: Iterable[Path]) -> list[StoredRun]:
    folders: dict[Path, Path] = {}
    for path in paths:
        require(path.is_dir(), f"No folder {path}. Name a run's folder, such as runs/face/cfg.")
        found = sorted(file.parent for file in path.rglob(RunFolder(path).summary.name))
        require(found, f"{path} holds no run. Name a folder that train.py wrote.")
        folders |= {folder.resolve(): folder for folder in found}
    above = os.path.commonpath([folder.parent for folder in folders])
    return [
        _read_run(RunFolder(path), str(whole.relative_to(above))) for whole, path in folders.items()
    ]


def _read_run(folder: RunFolder, name: str) -> StoredRun:
    summary = _read_record(folder.summary, "status")
    if summary["status"] != "finished":
        log.warning(f"{folder.path} is not finished: {summary['status']}.")
    # A run that failed before its first step has recorded no options.
    stored = _read_record(folder.config, "config") if folder.config.exists() else {"config": {}}
    options = {"task": stored.get("task"), **stored["config"]}
    options = {name: value for name, value in options.items() if name not in _BOOKKEEPING}
    return StoredRun(name, options, summary, read_history(folder.metrics))


def _read_record(path: Path, needed: str) -> dict[str, Any]:
    try:
        record = json.loads(read_text(path))
        version, _ = int(record["format_version"]), record[needed]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged or not ours. Leave its folder out.") from None
    refuse_newer_format(path, version, FORMAT_VERSION)
    return record


def group_by_setting(runs: Iterable[StoredRun]) -> dict[str, list[StoredRun]]:
    """Runs that stopped at different steps stay apart, since their metrics are not alike."""
    groups: list[list[StoredRun]] = []
    for run in runs:
        for group in groups:
            if (group[0].setting, group[0].summary.get("step")) == (
                run.setting,
                run.summary.get("step"),
            ):
                group.append(run)
                break
        else:
            groups.append([run])
    return {f"{g[0].name} +{len(g) - 1}" if g[1:] else g[0].name: g for g in groups}


def format_comparison(groups: dict[str, list[StoredRun]]) -> str:
    """A column for each group."""
    runs, settings = list(groups.values()), [group[0].setting for group in groups.values()]
    rows = [["", *groups]]
    for name in dict.fromkeys(name for setting in settings for name in setting):
        values = [_show(setting.get(name, "-")) for setting in settings]
        if len(set(values)) > 1:
            rows.append([name if name == "task" else flag(name), *values])
    rows.append(["--seed", *(_show([run.options.get("seed") for run in group]) for group in runs)])
    rows.append(["steps done", *(_show(group[0].summary.get("step")) for group in runs)])
    for name in dict.fromkeys(name for group in runs for run in group for name in run.metrics):
        rows.append([name, *(_spread([run.metrics.get(name) for run in group]) for group in runs)])
    return format_columns(rows)


def _show(value: Any) -> str:
    return " ".join(map(str, value)) or "none" if isinstance(value, list) else str(value)


def _spread(values: Sequence[Any]) -> str:
    if None in values:
        return "-"
    if len(values) == 1 or (isinstance(values[0], int) and len(set(values)) == 1):
        return format_number(values[0])
    mean, deviation = statistics.fmean(values), float(statistics.stdev(values))
    return f"{format_number(mean)} ± {format_number(deviation)}"


def compare(options: Options) -> None:
    require(options.runs, "Name one or more run folders.")
    require(
        options.plot.suffix.lower() in (".png", ".pdf", ".svg"),
        f"--plot {options.plot} names no format. End it with .png, .pdf or .svg.",
    )
    check_outputs(options, {"plot": "file"})
    groups = group_by_setting(read_runs(options.runs))
    print(format_comparison(groups))
    histories = {name: [run.history for run in group] for name, group in groups.items()}
    save_figure(draw_curves(histories), options.plot)
    log.info(f"The curves are in {options.plot}.")


if __name__ == "__main__":
    run_script(lambda: compare(parse_flags(Options)))
