"""Write a starting point that stands alone: one task, common/, their tests and the launcher."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import shutil
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from common.config import parse_flags
from common.errors import require, suggest
from common.files import drafted, writing
from common.script import run_script

ROOT = Path(__file__).resolve().parents[1]

_SHARED = (
    *("launch.sh", "requirements*.txt", "LICENSE", "common/**/*.py", "common/runtime/*.sh"),
    *("tools/__init__.py", "tools/_start.py", "tools/compare.py", "tools/doctor.py"),
    *("tools/machines.py", "tools/trial_run.py", "CHANGELOG.md", "docs/*.md"),
    *("docs/pictures/compare.png", "docs/pictures/results.png"),
    *("tests/__init__.py", "tests/conftest.py", "tests/processes.py", "tests/saved_as.py"),
    *("tests/forked.py", "tests/mutations.py", "tests/exports.py", "tests/archives.py"),
    *("tests/copies.py", "tests/faults.py", "tests/common/*.py", "tests/reference/*.py"),
    *("benchmarks/__init__.py", "benchmarks/measure.py"),
)
_OF_A_TASK = (
    *("{}/**/*.py", "{}/*.md", "{}/trained/*", "docs/pictures/{}_*"),
    *("tests/{}/*.py", "tests/reference/{}.npz", "tests/reference/keys/{}-*"),
    "benchmarks/{}_plain.py",  # the tests' oracles
)
_README = """\
# {name}

This began as the `{task}` task of vision-recipes.
[{task}/README.md]({task}/README.md) is its manual.

```bash
./launch.sh {task}    # train the demo; edit {task}/cfg.py for a run of your own
./launch.sh test    # run the tests
```

If the current Python lacks the requirements, `launch.sh` installs them into `.venv`.
"""
_IGNORED = "__pycache__/\n.venv/\n.venv.lock\n.hypothesis/\n.launch-*/\nruns/\nslurm-*.out\n"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Write a folder with one task and all that it needs, to start your own work from."""

    task: Positional[str]
    """The task to start from."""
    folder: Positional[Path]
    """A new or empty folder."""


def write_project(task: str, folder: Path) -> None:
    tasks = sorted(script.parent.name for script in ROOT.glob("*/train.py"))
    task = task.rstrip("/")
    require(task in tasks, f"No task {task}.{suggest(task, tasks)} Choose from: {' '.join(tasks)}")
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder. Choose another name.",
    )
    patterns = [*_SHARED, *(pattern.format(task) for pattern in _OF_A_TASK)]
    settings = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    texts = {
        "README.md": _README.format(name=folder.resolve().name, task=task),
        "pyproject.toml": settings[settings.index("[tool.ruff]") :],
        ".gitignore": _IGNORED,
    }
    # Inside the folder, since renaming that would strand a shell that stands in it.
    with writing(folder):
        with drafted(whole := folder / ".whole") as draft:
            for source in (path for pattern in patterns for path in ROOT.glob(pattern)):
                target = draft / source.relative_to(ROOT)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
            (draft / "launch.sh").chmod(0o755)
            for name, text in texts.items():
                (draft / name).write_text(text, encoding="utf-8")
        for entry in list(whole.iterdir()):
            entry.rename(folder / entry.name)
        whole.rmdir()


def main(options: Options) -> None:
    write_project(options.task, options.folder)
    print(f"Wrote {options.folder}. In it, ./launch.sh {options.task} trains the demo.")


if __name__ == "__main__":
    run_script(lambda: main(parse_flags(Options)))
