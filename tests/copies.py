"""Copying a task's folder and editing it, as a user would."""

import re
import shutil

from .processes import ROOT


def copy_of(task, root, *edits, name="mine"):
    """The copy, with each (file, old, new) applied to exactly one place."""
    shutil.copytree(ROOT / task, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    if not (root / "common").exists():
        (root / "common").symlink_to(ROOT / "common")
    for file, old, new in edits:
        text = (root / name / file).read_text()
        assert text.count(old) == 1, (file, old)
        (root / name / file).write_text(text.replace(old, new))
    return root / name


def readme_edits(task):
    """For each diff under "Change it", its edits."""
    section = (ROOT / task / "README.md").read_text().partition("## Change it")[2]
    return [
        [
            (file, *("".join(re.findall(rf"(?m)^[{sign} ](.*\n)", lines)) for sign in "-+"))
            for file, lines in re.findall(r"(?m)^--- (\S+)\n((?:(?!--- )[-+ ].*\n)+)", diff)
        ]
        for diff in re.findall(r"```diff\n(.*?)```", section, re.S)
    ]
