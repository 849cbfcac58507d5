"""Command lines: tyro fills a dataclass, and its complaints become our one-line errors."""

import contextlib
import dataclasses
import io
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import tyro

from .errors import UserError, suggest
from .options import flag

Options = TypeVar("Options")


def parse_flags(
    options: type[Options], args: Sequence[str] | None = None, default: Options | None = None
) -> Options:
    args = sys.argv[1:] if args is None else list(args)
    given_flags(options, args)
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            return tyro.cli(options, args=args, default=default or tyro.MISSING_NONPROP)
    except SystemExit as stop:
        if not stop.code:  # after --help
            raise
        raise UserError(_unbox(complaint.getvalue())) from None


def given_flags(options: Any, args: Sequence[str]) -> set[str]:
    """The fields that `args` sets. An unknown flag is an error that suggests the nearest."""
    known = {flag(field.name): field.name for field in dataclasses.fields(options)}
    given = set()
    for argument in args:
        spelling = argument.partition("=")[0].replace("_", "-")
        if not spelling.startswith("--") or spelling in ("--", "--help"):
            continue
        name = known.get(spelling) or known.get(spelling.replace("--no-", "--", 1))
        if name is None:
            hint = suggest(spelling, known) or " See --help."
            raise UserError(f"Unknown option {spelling}.{hint}")
        given.add(name)
    return given


def _unbox(complaint: str) -> str:
    """The text of tyro's framed error as one line, without its closing pointer to the help."""
    lines = re.findall(r"^[│|](.*)[│|]$", re.sub(r"\x1b\[[0-9;]*m", "", complaint), re.MULTILINE)
    text = " ".join(" ".join(line for line in lines if line.strip(" ─-")).split()) or complaint
    text = re.split("Argument helptext|For full helptext|Got errors", text)[0]
    return f"{text.rstrip(' .')}. See --help."
