"""Which checkpoint a run continues from, and whether it may."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint import DamagedFile, load_checkpoint, verify_archive
from ..config import config_from_checkpoint
from ..errors import UserError, require
from ..files import is_there, set_aside, sha256_of
from ..logs import log
from ..options import CommonConfig, flag, plain_values
from .run_folder import RunFolder


class Start(NamedTuple):
    path: Path | None
    """The checkpoint to continue from; None for a new run."""
    origin: str | None = None
    """Identifies the `--resume FILE` that this run began with."""


def find_start(cfg: CommonConfig, folder: RunFolder) -> Start:
    """Decide where to start. It changes nothing, so a refusal leaves the folder as it was."""
    if cfg.resume not in ("auto", "never"):
        return _start_from_file(Path(cfg.resume), cfg, folder)
    if not folder.holds_run():
        return Start(None)
    require(
        cfg.resume == "auto",
        f"{folder.path} holds a run, and --resume never forbids continuing it. "
        "Choose another --out.",
    )
    path, checkpoint = _newest_intact(folder, cfg.TASK)
    _check_options(cfg, checkpoint, path)
    return Start(path, checkpoint["run"]["origin"])


def _start_from_file(path: Path, cfg: CommonConfig, folder: RunFolder) -> Start:
    require(
        is_there(path) and path.is_file(),
        f"--resume {path}: no such file. Give auto, never or a checkpoint file.",
    )
    checkpoint = _load_intact(path, cfg.TASK)
    origin = sha256_of(path)
    is_last = is_there(folder.last) and path.samefile(folder.last)
    if not (is_there(folder.last) or is_there(folder.previous)):
        require(
            cfg.force or not folder.holds_run() or path.parent.samefile(folder.checkpoints),
            f"{folder.checkpoints} holds other checkpoints than {path}. Choose another --out, "
            "or pass --force to overwrite them.",
        )
    elif not is_last:
        try:
            newest_path, newest = _newest_intact(folder, cfg.TASK)
        except DamagedFile:
            newest_path, newest = path, checkpoint
        if newest["run"]["origin"] == origin:
            # The same command again, as after a requeue: going back would lose the work since.
            path, checkpoint = newest_path, newest
        else:
            require(
                cfg.force or path.parent.samefile(folder.checkpoints) or newest_path == path,
                f"{folder.path} holds another run than {path}. Choose another --out, "
                "or pass --force to overwrite it.",
            )
    _check_options(cfg, checkpoint, path)
    return Start(path, origin)


def _newest_intact(folder: RunFolder, task: str) -> tuple[Path, dict[str, Any]]:
    require(
        is_there(folder.last) or is_there(folder.previous),
        f"{folder.checkpoints} holds checkpoints but no last.pt. "
        "Name one with --resume FILE, or choose another --out.",
    )
    try:
        if not is_there(folder.last):
            raise DamagedFile(f"{folder.last} is missing.")
        checkpoint = _load_intact(folder.last, task)
    except DamagedFile as damage:
        if not is_there(folder.previous):
            raise
        checkpoint = _load_intact(folder.previous, task)
        log.warning(f"{str(damage).split('. ')[0].rstrip('.')}. Using {folder.previous} instead.")
        return folder.previous, checkpoint
    if checkpoint["run"].get("unvalidated") and is_there(folder.previous):
        with contextlib.suppress(DamagedFile):
            if (before := _load_intact(folder.previous, task))["step"] == checkpoint["step"] - 1:
                log.info(f"Step {checkpoint['step']} was not validated, so it is taken again.")
                return folder.previous, before
    return folder.last, checkpoint


def _load_intact(path: Path, task: str) -> dict[str, Any]:
    checkpoint = load_checkpoint(path, task)
    require(
        "run" in checkpoint,
        f"{path} holds weights but no training state. To start from them, use --init.",
    )
    verify_archive(path)
    return checkpoint


def _check_options(cfg: CommonConfig, checkpoint: Mapping[str, Any], path: Path) -> None:
    before = plain_values(config_from_checkpoint(type(cfg), checkpoint, path))
    digests = checkpoint["run"]["starting_files"]
    changes = []
    for name, value in plain_values(cfg).items():
        if value == before[name] or name in cfg.FREE_ON_RESUME:
            continue
        is_start = name in cfg.STARTING_FILES
        if is_start and (not value or sha256_of(Path(value)) == digests.get(name)):
            continue
        changes.append(f"{flag(name)} was {before[name]} and is now {value}")
    if changes:
        refuse_change(f"{path} was trained with other options: {'; '.join(changes)}.", cfg.force)


def set_aside_damaged(folder: RunFolder) -> None:
    """Before a run that could not continue from last.pt replaces it."""
    for path in filter(is_there, (folder.last, folder.previous)):
        try:
            verify_archive(path)
        except DamagedFile:
            set_aside(path)


def refuse_change(what: str, force: bool) -> None:
    if not force:
        raise UserError(f"{what} For a new run choose another --out; to continue, pass --force.")
    log.warning(f"{what} Continuing, as --force asks.")


def digest_starting_files(cfg: CommonConfig) -> dict[str, str | None]:
    return {name: sha256_of(path) for name in cfg.STARTING_FILES if (path := getattr(cfg, name))}
