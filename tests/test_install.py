"""The wheel, its command, and the folders that `new` writes."""

import ast
import json
import os
import re
import sys
import zipfile
from importlib.util import resolve_name

import numpy as np
import pytest
import torch

from common.errors import UserError
from tools.new import write_project

from .installing import copy_of_clone, install, installed, wheel  # noqa: F401
from .processes import ROOT, TASKS, run_command, summary
from .test_predictors import OPTIONS, row_of_the_script, stored, write_sample

HERE = {"PYTHON": sys.executable, "NPROC": "1"}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_wheel_holds_the_tree_unchanged_and_a_package_under_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        assert {name.split("/")[0] for name in names} == {"vision_recipes"}
        for folder in ("common", *TASKS):
            for path in (ROOT / folder).rglob("*.py"):
                name = path.relative_to(ROOT)
                assert archive.read(f"vision_recipes/_source/{name}") == path.read_bytes()
                assert not re.search(
                    rb"(?m)^\s*(from|import) common", archive.read(f"vision_recipes/{name}")
                )


USE = """
import json, sys
import numpy as np
from PIL import Image
import vision_recipes
from vision_recipes.face.heads import CurricularFace

rows = {}
for task, (checkpoint, file, options) in json.load(open("jobs.json")).items():
    predict = vision_recipes.load(checkpoint, device="cpu", **options)
    image = file if task == "video_ssl" else Image.open(file)
    rows[task] = [predict(each) for each in (file, image, np.load(f"{task}.npy"))]
try:
    vision_recipes.load("gone.pt")
except vision_recipes.UserError:
    json.dump(rows, open("rows.json", "w"))
"""


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_load_agrees_with_predict_in_a_project_that_has_our_folders_names(
    source, tmp_path, request
):
    url = f"git+file://{ROOT}"
    command, _ = (
        install(url, tmp_path / "venv") if source == "git" else request.getfixturevalue("installed")
    )
    jobs, expected = {}, {}
    for task in TASKS:
        file, pixels = write_sample(task, tmp_path)
        np.save(tmp_path / f"{task}.npy", pixels)
        jobs[task] = str(stored(task)), str(file), OPTIONS.get(task, {})
        expected[task] = row_of_the_script(task, file)
    for name in ("common", *TASKS):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the project`s own was imported')")
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert run_command([command.with_name("python"), "-c", USE], cwd=tmp_path, env=threads) == ""
    for task, rows in json.loads((tmp_path / "rows.json").read_text()).items():
        assert [row | {"file": jobs[task][1]} for row in rows] == [expected.pop(task)] * 3
    assert not expected


EDITABLE = """
import numpy, vision_recipes
from vision_recipes.common.checkpoint import load_checkpoint
from vision_recipes.face.heads import EDITED
try:
    load_checkpoint(__import__("pathlib").Path("gone.pt"), "face")
except vision_recipes.UserError:
    print(EDITED, vision_recipes.load("french")(numpy.full((600, 500), 255, "uint8"))["lines"])
"""


def test_an_editable_install_gives_the_package_with_its_edits(tmp_path):
    command, _ = install(clone := copy_of_clone(tmp_path), tmp_path / "venv", "-e")
    with (clone / "face/heads.py").open("a") as file:
        file.write("EDITED = 7\n")
    (project := tmp_path / "project").mkdir()
    (project / "face.py").write_text("raise SystemExit('the project`s own was imported')")
    use = [command.with_name("python"), "-c", EDITABLE]
    assert run_command(use, cwd=project) == "7 []\n"
    assert "vision-recipes new TASK DIR" in run_command([command], cwd=project)
    (project / "common.py").touch()
    assert "install vision-recipes without -e" in run_command(use, succeeds=False, cwd=project)


@pytest.mark.guard
def test_the_installed_package_finds_the_shipped_weights(installed, tmp_path):
    page = "numpy.full((600, 500), 255, 'uint8')"  # which takes the finder too
    code = f"import numpy, vision_recipes; print(vision_recipes.load('latin')({page})['lines'])"
    assert run_command([installed[0].with_name("python"), "-c", code], cwd=tmp_path).endswith(
        "[]\n"
    )


@pytest.mark.slow
def test_mypy_sees_the_packages_types(installed, tmp_path):
    pytest.importorskip("mypy")
    lines = ["import vision_recipes", "p = vision_recipes.load('x')", "p(['a'])['text']", "p(7)"]
    (tmp_path / "use.py").write_text("\n".join([*lines, "p('a')['text']"]))
    check = [sys.executable, "-m", "mypy", "--python-executable", installed[0].with_name("python")]
    report = run_command([*check, "use.py"], succeeds=False, cwd=tmp_path)
    assert re.findall(r"use\.py:(\d): error", report) == ["3", "4"]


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
    assert '"count"' in call(
        "evaluate", "--checkpoint", last, "--data", data, "--json", "/dev/stdout"
    )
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


def imports_of(file, root):
    """The full names of what a file imports at its top level, relative imports too."""
    package = ".".join(file.relative_to(root).parent.parts)
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def has_module(root, name):
    path = root.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").is_file()


@pytest.mark.parametrize("task", TASKS)
def test_a_new_folder_holds_one_task_and_all_that_its_tests_import(task, tmp_path):
    write_project(task, tmp_path)
    assert [path.parent.name for path in tmp_path.glob("*/train.py")] == [task]
    imported = {name for file in tmp_path.rglob("*.py") for name in imports_of(file, tmp_path)}
    ours = {name for name in imported if has_module(ROOT, name)}
    assert {"common.run", "tests.processes"} <= ours
    assert {name for name in ours if not has_module(tmp_path, name)} == set()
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
