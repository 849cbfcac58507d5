"""What a release offers to programs: its public names, their signatures, and its flags.

To pin a release, run this in a checkout of it, and never write that file again:

    PYTHONPATH=. python PATH/TO/surface.py > COMMIT.txt
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

_PLAIN = (bool, int, float, str, type(None))
REQUIRED, SOME_DEFAULT = "<required>", "<default>"


def resolve(name):
    module, _, attributes = name.partition(":")
    found = importlib.import_module(module)
    for attribute in filter(None, attributes.split(".")):
        found = getattr(found, attribute)
    return found


def parameters_of(thing):
    """[name, kind, default] for each parameter; None if it is not called."""
    if not (callable(thing) and (inspect.isroutine(thing) or inspect.isclass(thing))):
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception class
        return None
    return [[p.name, p.kind.name, _default(p)] for p in parameters]


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return SOME_DEFAULT if "VAR" in parameter.kind.name else REQUIRED
    items = value if isinstance(value, tuple) else (value,)
    return repr(value) if all(isinstance(item, _PLAIN) for item in items) else SOME_DEFAULT


def broken_calls(before, now):
    """The parameters with which a call that worked before would fail, or mean something else."""
    before, now = ([(k if "VAR" in k else n, k, d) for n, k, d in each] for each in (before, now))
    by_name = {name: (at, kind, default) for at, (name, kind, default) in enumerate(now)}
    broken = []
    for at, (name, kind, default) in enumerate(before):
        now_at, now_kind, now_default = by_name.pop(name, (None, None, None))
        in_place = now_at == at or "POSITIONAL" not in kind
        takes_it = now_kind == kind or (now_kind == "POSITIONAL_OR_KEYWORD" and "VAR" not in kind)
        if not (in_place and takes_it and default in (REQUIRED, now_default)):
            broken.append(name)
    return broken + [name for name, (_, _, default) in by_name.items() if default == REQUIRED]


def flags_of(script):
    """Each flag in the script's help, and each of its choices as `--flag choice`."""
    if script == "launch.sh":  # its commands, flags and variables
        usage = subprocess.run(["bash", script, "--help"], capture_output=True, text=True).stdout
        words = re.findall(r"launch\.sh ([a-z]+)|(--[\w-]+)|(?m:^([A-Z]+) )", usage)
        scripts = re.findall(r"\w+", re.search(r"SCRIPT TASK \S+(.*)", usage)[1])
        return sorted({*map("".join, words), *scripts} - {"or"})
    text = io.StringIO()
    with (
        mock.patch.object(sys, "argv", [script, "--help"]),
        mock.patch.dict("os.environ", COLUMNS="400"),
        warnings.catch_warnings(action="ignore"),  # runpy's, if the script is imported already
        contextlib.redirect_stdout(text),
        contextlib.suppress(SystemExit),
    ):
        module = script.removesuffix(".py").replace("/", ".")
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    flags = set()
    rows = re.findall(r"(?m)^\W{1,2}(--\w[\w-]*)(?:, (--[\w-]+))?(?: \{(.*?)\})?", text.getvalue())
    for flag, negation, choices in rows:
        flags |= {flag, negation or flag, *(f"{flag} {c}" for c in choices.split(",") if c)}
    for flag, choices in re.findall(r"\[(--\w+) (\w+\|[\w|]+)\]", text.getvalue()):  # the doctor's
        flags |= {flag, *(f"{flag} {choice}" for choice in choices.split("|"))}
    return sorted(flags)


def _defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{name}" for name in _defined(node.body))
        # A dataclass's field(...) leaves no attribute. The class's signature stands for it.
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            if ast.unparse(node.value).startswith("field("):
                continue
            targets = getattr(node, "targets", None) or [node.target]
            yield from (n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name))


def _names(path):
    """What a file defines, and what it takes from common: a copy of it goes on asking for that."""
    module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    tree = ast.parse(path.read_bytes())
    yield from (f"{module}:{name}" for name in _defined(tree.body))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("common"):
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


def _surface():
    tasks = sorted(script.parent.name for script in Path().glob("*/train.py"))
    files = sorted(file for folder in ("common", *tasks) for file in Path(folder).rglob("*.py"))
    recipes = [file for file in files if file.stem == "cfg" or "configs" in file.parts]
    for name in dict.fromkeys(n for file in files if file not in recipes for n in _names(file)):
        if not re.search(r"[.:]_(?!_\w+__)", name):
            yield "name", name, parameters_of(resolve(name))
    yield "flags", "launch.sh", flags_of("launch.sh")
    for path in (*files, *sorted(Path("tools").glob("*.py"))):
        if 'if __name__ == "__main__"' in path.read_text() and path.parts[0] != "common":
            yield "flags", str(path), flags_of(str(path))
    for path in recipes:
        yield "recipe", str(path), None


if __name__ == "__main__":
    for row in list(_surface()):
        print(json.dumps(row, separators=(",", ":")))
