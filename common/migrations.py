"""Brings what earlier releases stored up to date. A task's own cases are in its own such file."""

import unicodedata
from collections.abc import Iterable
from typing import Any

FORMERLY: dict[str, Any] = {"takes_every_file": True}
"""For every task, as `CommonConfig.FORMERLY` is for one."""


def with_later_facts(facts: dict[str, Any]) -> dict[str, Any]:
    """A run from before --anyway went on past every doubt, and `auto` was float32 on a CPU."""
    return {"anyway": True, "auto_precision": {"cpu": "fp32"}} | facts


def doubts_of_index(facts: dict[str, Any]) -> list[str]:
    """An archive's index once held its doubts among its notes."""
    return facts.get("doubts", facts["notes"])


def was_corrected(value: Any, before: Any) -> bool:
    """Whether a run's plain `value` is what a recipe said `before`: a set, if it said several."""
    return value in (list(before) if isinstance(before, set) else [before])


def are_composed(names: Iterable[str] | None) -> bool:
    """False for stored classes that kept decomposed accents, and with them their order."""
    return all(unicodedata.is_normalized("NFC", name) for name in names or ())


def guess_first_settings(groups: Iterable[dict[str, str]]) -> list[dict[str, str]]:
    """For a checkpoint that lacks them: of its settings, only a scheduler's rate has changed."""
    return [group | {"lr": ""} if "initial_lr" in group else group for group in groups]
