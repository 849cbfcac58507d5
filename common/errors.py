"""The error that a user's mistake raises."""

import difflib
import re
from collections.abc import Iterable, Sequence

HOW_TO_SKIP = "To go on without it, pass --skip-unreadable."


class UserError(Exception):
    """A mistake in the input. The message names the file or option, and the fix."""


class UnreadableSample(UserError):
    """One sample cannot be read. Training replaces it; evaluation may be told to skip it."""


class OutOfReach(UserError):
    """A file cannot be read just now. It is neither damaged nor gone."""


class Forbidden(OutOfReach, UnreadableSample):
    """A sample's permissions keep us out. That lasts, so evaluation may be told to skip it."""


class Diverged(UserError):
    """Training has left the finite numbers, so its state is not worth saving."""


class Hang(UserError):
    """A rank or a worker has made no progress for --hang-minutes."""


class Interrupted(Exception):
    """A signal has stopped work that the same command continues."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest known name, or "" if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def name_some(names: Sequence[object], most: int = 5) -> str:
    """Join names for a message: "a, b, c and 12 more"."""
    shown = ", ".join(str(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def cannot_get(
    name: str, error: BaseException, otherwise: str = "Or give a file of weights instead."
) -> UserError:
    """For a failed download. The hub's own words hold its advice, such as to log in."""
    from huggingface_hub import constants, errors

    words = re.sub(r"\(Request ID: [^)]*\)", "", str(error))
    if constants.HF_HUB_OFFLINE and isinstance(error, errors.LocalEntryNotFoundError):
        words = "it is not cached, and HF_HUB_OFFLINE is set. Unset that where there is a network"
    cause = " ".join(words.split())[:800].rstrip(".")
    return UserError(f"Cannot get {name} ({type(error).__name__}): {cause}. {otherwise}")
