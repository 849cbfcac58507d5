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
import sys
import warnings
from pathlib import Path
from unittest import mock

_SCRIPTS = ("train", "finetune", "evaluate", "predict", "prepare", "export", "compare", "new")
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


def _surface():
    tasks = sorted(script.parent.name for script in Path().glob("*/train.py"))
    for path in sorted(file for folder in ("common", *tasks) for file in Path(folder).glob("*.py")):
        if path.stem in ("__init__", "cfg"):
            continue
        module = f"{path.parent.name}.{path.stem}"
        for name in dict.fromkeys(_defined(ast.parse(path.read_bytes()).body)):
            if not re.search(r"(^|\.)_(?!_\w+__)", name):
                yield "name", f"{module}:{name}", parameters_of(resolve(f"{module}:{name}"))
    for path in sorted(file for folder in ("tools", *tasks) for file in Path(folder).glob("*.py")):
        if path.stem in _SCRIPTS:
            yield "flags", str(path), flags_of(str(path))
    for path in sorted(Path().glob("*/configs/*.py")):
        yield "recipe", str(path), None


if __name__ == "__main__":
    for row in list(_surface()):
        print(json.dumps(row, separators=(",", ":")))
