"""What holds for every task folder."""

import ast
import dataclasses
import importlib

import pytest
from torch.distributed.run import get_args_parser

from common.config import config_from_recipe
from common.options import flag

from .processes import ROOT, TASKS, run

SCRIPTS = [
    f"{task}/{name}.py"
    for task in TASKS
    for name in ("train", "evaluate", "predict", "prepare", "finetune", "train_finder", "export")
    if (ROOT / task / f"{name}.py").exists()
]


def options_of(script):
    module = importlib.import_module(script.removesuffix(".py").replace("/", "."))
    names = ("Options", "Config", "FinetuneConfig", "FinderConfig", "ExportOptions")
    return next(getattr(module, name) for name in names if hasattr(module, name))


@pytest.mark.parametrize("folder", ["common", *TASKS])
def test_no_folder_imports_a_task_by_name(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [node.module]
            assert not {name.split(".")[0] for name in names} & set(TASKS), path


@pytest.mark.parametrize("task", TASKS)
def test_every_recipe_loads_and_train_fits_on_a_few_screens(task):
    config = options_of(f"{task}/train.py")
    assert config_from_recipe(config, ROOT / task / "cfg.py").demo
    for recipe in (ROOT / task / "configs").glob("*.py"):
        has_script = f"{task}/{recipe.name}" in SCRIPTS
        its_config = options_of(f"{task}/{recipe.name}") if has_script else config
        assert config_from_recipe(its_config, recipe).demo == recipe.stem.startswith("demo")
    assert len((ROOT / task / "train.py").read_text().splitlines()) < 200


@pytest.mark.parametrize("script", SCRIPTS)
def test_torchrun_passes_every_flag_on(script):
    flags = [flag(field.name) for field in dataclasses.fields(options_of(script))]
    assert get_args_parser().parse_args([script, *flags]).training_script_args == flags


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_works_from_anywhere(script, tmp_path):
    assert "usage:" in run(ROOT / script, "--help", cwd=tmp_path)


@pytest.mark.parametrize("task", TASKS)
def test_a_demos_help_writes_nothing(task, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "usage:" in run(ROOT / task / "demo.py", "--help")
    assert not (tmp_path / "vision-recipes").exists()


@pytest.mark.parametrize("task", TASKS)
def test_no_task_imports_the_insides_of_run(task):
    assert [p for p in (ROOT / task).rglob("*.py") if "common.runtime" in p.read_text()] == []
