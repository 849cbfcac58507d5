"""Refusing what would probably give a wrong figure, a loss or a leak, unless the user means it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from .errors import UserError
from .logs import warn_once

anyway = ContextVar("anyway", default=False)
"""Whether doubts are only logged: under --anyway, and while a run that has begun is set up."""


class Doubt(UserError):
    """The input is probably not what its user takes it for."""


def doubt(message: str) -> None:
    """`message` names the problem and its fix."""
    if not anyway.get():
        raise Doubt(f"{message} If you mean it, pass --anyway.")
    warn_once(message)


@contextlib.contextmanager
def going_on(is_meant: bool) -> Iterator[None]:
    before = anyway.set(is_meant)
    try:
        yield
    finally:
        anyway.reset(before)
