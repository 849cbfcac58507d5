"""The docs' commands work, and their links lead somewhere."""

import os
import re
import sys
from pathlib import Path

import pytest

from .processes import ROOT, TASKS, run_command

PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    *(p for t in TASKS for p in (ROOT / t).rglob("*.md")),
]


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_demos_commands_work_for_a_few_steps(task, tmp_path):
    for name in ("launch.sh", task):
        (tmp_path / name).symlink_to(ROOT / name)
    section = re.search(r"## The demo\n(.*?)\n## ", (ROOT / task / "README.md").read_text(), re.S)
    commands = "".join(re.findall(r"```bash\n(.*?)```", section[1], re.S))
    commands, count = re.subn(rf"(?m)^(\./launch.sh {task})$", r"\1 --steps 2", commands)
    commands = commands.replace("--epochs 5", "--steps 2")
    assert count == 1
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {"PYTHON": sys.executable, "PATH": path, "NPROC": "1"}
    run_command(["bash", "-euc", commands], cwd=tmp_path, env=env)
    assert list(tmp_path.rglob("*.safetensors")) and list(tmp_path.glob("runs/**/plots/*.png"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


@pytest.mark.parametrize("task", TASKS)
def test_a_tasks_readme_is_read_in_five_minutes(task):
    assert len((ROOT / task / "README.md").read_text().split()) <= 1400


@pytest.mark.parametrize("folder", ["common", *TASKS])
def test_each_files_first_line_says_its_job(folder):
    files = [p for p in (ROOT / folder).rglob("*.py") if "configs" not in p.parts]
    assert [p.name for p in files if not p.read_text().startswith('"""')] in ([], ["cfg.py"])
