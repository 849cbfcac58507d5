"""What holds for every task folder."""

import ast
import dataclasses
import importlib
import sys

import pytest
from torch.distributed.run import get_args_parser

from common.config import config_from_recipe
from common.options import flag
from common.requirements import unmet

from .processes import ROOT, our_errors, run, run_command

TASKS = sorted(script.parent.name for script in ROOT.glob("*/train.py"))
SCRIPTS = [
    f"{task}/{name}.py"
    for task in TASKS
    for name in ("train", "evaluate", "predict", "prepare", "export")
    if (ROOT / task / f"{name}.py").exists()
]


def options_of(script):
    module = importlib.import_module(script.removesuffix(".py").replace("/", "."))
    return getattr(module, "Options", None) or module.Config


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
        assert config_from_recipe(config, recipe).demo == recipe.stem.startswith("demo")
    assert len((ROOT / task / "train.py").read_text().splitlines()) < 200


@pytest.mark.parametrize("script", SCRIPTS)
def test_torchrun_passes_every_flag_on(script):
    flags = [flag(field.name) for field in dataclasses.fields(options_of(script))]
    assert get_args_parser().parse_args([script, *flags]).training_script_args == flags


@pytest.mark.parametrize("script", SCRIPTS)
def test_help_works_from_anywhere_without_importing_torch(script, tmp_path):
    output = run("-X", "importtime", ROOT / script, "--help", cwd=tmp_path)
    assert "usage:" in output
    assert "torch" not in [line.split("|")[-1].strip() for line in output.splitlines()]


def test_the_launcher_prints_our_message_once_and_last(tmp_path):
    env = {"PYTHON": sys.executable, "NPROC": "2"}
    arguments = [ROOT / "launch.sh", TASKS[0], "--epoch", "1"]
    output = run_command(arguments, succeeds=False, cwd=tmp_path, env=env)
    message = "error: Unknown option --epoch. Did you mean --epochs?"
    assert our_errors(output) == output.splitlines()[-1:] == [message]


def test_the_launcher_lists_the_tasks_for_an_unknown_one():
    output = run_command([ROOT / "launch.sh", "faces"], succeeds=False)
    assert output == f"error: faces is not a task folder. Choose from: {' '.join(TASKS)}\n"


def test_the_launcher_sees_which_requirements_are_unmet(tmp_path):
    (tmp_path / "a.txt").write_text("# note\nnumpy>=1\nnumpy>=999\nopencv-python\n")
    (tmp_path / "b.txt").write_text("-r a.txt\nno-such-package\n")
    assert unmet(tmp_path / "b.txt") == ["numpy>=999", "no-such-package"]
