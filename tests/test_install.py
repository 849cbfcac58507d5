"""The wheel, its command, and the folders that `new` writes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from common.errors import UserError
from tools.new import write_project

from .processes import ROOT, TASKS, run_command, run_fresh, summary

HERE = {"PYTHON": sys.executable, "NPROC": "1"}


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from a copy, since building leaves files beside the source."""
    folder = tmp_path_factory.mktemp("wheel")
    litter = shutil.ignore_patterns(".*", "runs", "build", "__pycache__", "*.egg-info")
    source = shutil.copytree(ROOT, folder / "source", ignore=litter)
    run_fresh("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source)
    return next(folder.glob("vision_recipes-*.whl"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """A new environment that holds the wheel, and borrows the requirements from this one."""
    venv = tmp_path_factory.mktemp("venv")
    run_fresh("-m", "venv", "--without-pip", venv)
    run_fresh("-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", wheel)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return venv / "bin/vision-recipes", packages


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_wheel_holds_the_tree_unchanged_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        assert {name.split("/")[0] for name in names} == {"vision_recipes"}
        for folder in ("common", *TASKS):
            for path in (ROOT / folder).rglob("*.py"):
                assert archive.read(f"vision_recipes/{path.relative_to(ROOT)}") == path.read_bytes()


SAMPLES = {
    "face": ("val", "val/stranger000"),
    "relabel": ("val", "val/ring/0000.jpg"),
    "htr": ("val", "val/page0000.png"),
    "deepfake": ("val", "test/swap/p00_p01"),
    "video_ssl": (".", "videos/test/rising/rising_00.mp4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_command_trains_evaluates_predicts_and_exports(task, installed, tmp_path):
    command, packages = installed
    before, last = files_in(packages), f"runs/{task}/demo/checkpoints/last.pt"

    def call(script, *flags):
        return run_command([command, script, task, *flags], cwd=tmp_path, env={"NPROC": "1"})

    call("train", "--cfg", "demo", "--steps", 2)
    folder = call("demo").strip()
    data, sample = (os.path.join(folder, name) for name in SAMPLES[task])  # noqa: PTH118
    assert '"count"' in call("evaluate", "--checkpoint", last, "--data", data)
    assert sample in call("predict", "--checkpoint", last, sample)
    assert "onnxruntime" in call("export", "--checkpoint", last, "--out", "net.onnx")
    assert "best step" in run_command([command, "compare", "runs"], cwd=tmp_path)
    assert files_in(packages) == before


def test_the_command_explains_itself(installed):
    assert "vision-recipes new TASK DIR" in run_command([installed[0]])
    message = run_command([installed[0], "evaluate"], succeeds=False)
    assert message == f"error: Name a task after evaluate. Choose from: {' '.join(TASKS)}\n"


def moved_project(command, task, tmp_path):
    run_command([command, "new", task, tmp_path / "first place"])
    return (tmp_path / "first place").rename(tmp_path / "my work")


@pytest.mark.parametrize("task", TASKS)
def test_a_new_folder_holds_one_task_and_all_that_its_tests_import(task, tmp_path):
    write_project(task, tmp_path)
    assert [path.parent.name for path in tmp_path.glob("*/train.py")] == [task]
    imports = subprocess.getoutput(rf"grep -rhoP '^from \K[a-z][\w.]*' '{tmp_path}' --include=*.py")
    ours = [name.replace(".", "/") for name in imports.split()]
    ours = [name for name in ours if (ROOT / name.split("/")[0]).is_dir()]
    assert ours and [n for n in ours if not list(tmp_path.glob(f"{n}*"))] == []
    with pytest.raises(UserError, match="not an empty folder"):
        write_project(task, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_moved_folder_trains_and_passes_its_tests_without_the_package(task, installed, tmp_path):
    project = moved_project(installed[0], task, tmp_path)
    run_command(["./launch.sh", task, "--max-steps", 2], cwd=project, env=HERE)
    assert summary(project / "runs" / task / "cfg")["step"] == 2
    report = run_command(["./launch.sh", "test", "-q"], timeout=1800, cwd=project, env=HERE)
    assert " passed" in report
