"""A copy of a task runs under any name, at any depth, and with files of the user's own."""

import ast
import shutil
import sys

import pytest

from .copies import copy_of
from .processes import ROOT, TASKS, history, our_errors, run, run_command, run_fresh, summary

FLAGS = ("--steps", 1, "--batch-size", 6, "--workers", 0, "--val-data")
SCRIPTS = [
    path
    for folder in (*TASKS, "tools", "benchmarks", "experiments")
    for path in (ROOT / folder).glob("*.py")
    if "if not __package__" in path.read_text()
]
LOGGED = "                run.backward(loss)\n"
OWN_LOSS = [
    ("train.py", "import torch\n", "import my_loss\nimport torch\n"),
    ("train.py", LOGGED, LOGGED + "                run.log(mine=my_loss.VALUE)\n"),
]


@pytest.fixture
def root(tmp_path):
    """A clone, as far as running a task needs it."""
    for folder in ("common", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("launch.sh", "requirements.txt"):
        shutil.copy(ROOT / file, tmp_path)
    return tmp_path


def with_own_loss(root, name):
    mine = copy_of("relabel", root, *OWN_LOSS, name=name)
    (mine / "my_loss.py").write_text("import helper\nVALUE = helper.VALUE\n")
    (mine / "helper.py").write_text("VALUE = 7.0\n")
    return mine


@pytest.mark.parametrize(
    "name",
    [
        *("exp/mine", "relabel_lr0.1"),
        *(
            pytest.param(name, marks=pytest.mark.guard)
            for name in ("my runs/v1.2/try-3", "2nd", "json", "timm", "exp/common", "größe")
        ),
    ],
)
def test_a_copy_trains_with_a_file_from_beside_it_and_exports(name, root):
    mine = with_own_loss(root, name)
    run(f"{name}/train.py", *FLAGS, "--workers", 1, cwd=root)
    out = root / "runs" / name / "cfg"
    assert history(out, "train")[0]["mine"] == 7
    last = out / "checkpoints/last.pt"
    assert "other code" not in run(
        "export.py", "--checkpoint", last, "--out", "a.safetensors", cwd=mine
    )


@pytest.mark.guard
@pytest.mark.parametrize("task", TASKS)
def test_every_script_of_a_deep_copy_with_a_dot_starts(task, root):
    mine = copy_of(task, root, name=f"exp/{task}_lr0.1")
    for script in (path.name for path in SCRIPTS if path.parent.name == task):
        said = run(mine / script, "--help", cwd=root.parent)
        assert "usage:" in said
    run(mine / "train.py", *FLAGS, "--out", root / "run", ranks=2, cwd=root.parent)
    assert summary(root / "run")["status"] == "finished"


@pytest.mark.guard
@pytest.mark.parametrize("name", ["exp/mine", "relabel_lr0.1", "json"])
def test_the_launcher_and_its_doctor_take_such_a_copy(name, root):
    with_own_loss(root, name)
    here = {"cwd": root, "env": {"PYTHON": sys.executable, "NPROC": "2"}}
    run_command(["./launch.sh", name, *FLAGS], **here)
    assert history(root / "runs" / name / "cfg", "train")[0]["mine"] == 7
    assert "samples/s" in run_command(["./launch.sh", "doctor", name, *FLAGS], **here)


def test_a_file_from_beside_a_task_is_found_when_a_program_imports_the_task(root):
    with_own_loss(root, "mine")
    (root / "check.py").write_text("import mine.train\nprint(mine.train.my_loss.VALUE)")
    assert run(root / "check.py").split() == ["7.0"]


def test_a_copy_outside_the_root_says_where_it_belongs(tmp_path):
    shutil.copytree(ROOT / "htr", tmp_path / "mine")
    (error,) = our_errors(run_fresh("mine/train.py", cwd=tmp_path, succeeds=False))
    assert "below the folder that holds common/" in error


def test_a_script_starts_with_its_docstring_and_two_lines_that_are_the_same_everywhere():
    starts = set()
    for script in SCRIPTS:
        tree = ast.parse(script.read_text())
        assert ast.get_docstring(tree) and "sys.path" not in ast.unparse(tree), script
        starts.add(ast.unparse(tree.body[1]))
    assert len(SCRIPTS) > 40 and [len(start.splitlines()) for start in starts] == [2]
    assert len({(script.parent / "_start.py").read_text() for script in SCRIPTS}) == 1
