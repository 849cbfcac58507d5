"""Imports run one way, and training leaves the other scripts' code alone."""

import ast
import graphlib
import importlib.util

import pytest

from .processes import ROOT, TASKS, run

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("common", *TASKS)
    for path in (ROOT / folder).rglob("*.py")
}


def loaded_by(module, tmp_path):
    """Our modules that a new process holds after it has imported this one."""
    (tmp_path / "probe.py").write_text(f"import sys, {module}\nprint(*sys.modules)")
    (tmp_path / "common").symlink_to(ROOT / "common")
    for task in TASKS:
        (tmp_path / task).symlink_to(ROOT / task)
    loaded = set(run(tmp_path / "probe.py").split()) & set(MODULES)
    assert module in loaded
    return loaded


@pytest.mark.parametrize(("module", "most"), [("meters", 8), ("schedules", 8), ("checkpoint", 12)])
def test_the_small_helpers_stay_small(module, most, tmp_path):
    assert len(loaded_by(f"common.{module}", tmp_path)) <= most


@pytest.mark.parametrize(
    "script", [*(f"{task}.train" for task in TASKS), "video_ssl.finetune", "htr.train_finder"]
)
def test_training_imports_nothing_that_prepares_exports_or_predicts(script, tmp_path):
    others = ("scripts", "prepare", "predict", "export", "evaluate")
    assert [m for m in loaded_by(script, tmp_path) if set(m.split(".")) & set(others)] == []


def imports_of(name):
    """Also those inside functions, which would hide a cycle."""
    package = name if MODULES[name].stem == "__init__" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            inner = [f"{source}.{alias.name}" for alias in node.names]
            yield from (each if each in MODULES else source for each in inner)


def test_no_import_leads_back_to_where_it_began():
    graph = {name: set(imports_of(name)) & set(MODULES) for name in MODULES}
    assert "common.run" in graph["face.train"] and "face.heads" in graph["face.train"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("task", TASKS)
def test_model_py_opens_no_file(task):
    opening = ("checkpoint", "weights", "files", "formats", "pathlib", "config")
    imported = [name for name in imports_of(f"{task}.model") if not name.startswith("torch")]
    assert not [name for name in imported if set(name.split(".")) & set(opening)]
    assert "def open_data(" in MODULES[f"{task}.dataset"].read_text()
