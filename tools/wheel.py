"""Builds the installed package. pyproject.toml names `BuildPackage` as setuptools' build_py.

The source says `from common…`, so that a copied task folder works. Installed, `common` may be the
user's own, so the build rewrites those imports. The tree stays beside them, unchanged, in
`_source/`: the command runs it, and `new` copies from it. An editable install is editable/.
"""

import re
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

_NAME = "vision_recipes"
_PACKAGES = ("common", "face", "relabel", "htr", "deepfake", "video_ssl")
_CODE = (*(f"{package}/**/*.py" for package in _PACKAGES), "common/runtime/*.sh")
# The tests and the docs come along for `vision-recipes new`.
_TREE = (
    *_CODE,
    *("launch.sh", "requirements*.txt", "pyproject.toml", "LICENSE", "CHANGELOG.md", "tools/*.py"),
    *("*/README.md", "*/reference.md", "*/trained/*", "docs/*.md", "docs/pictures/*"),
    *("benchmarks/*.py", "tests/**/*.py", "tests/reference/*.npz", "tests/reference/keys/*"),
)


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:
            return
        package = Path(self.build_lib, _NAME)
        shutil.rmtree(package, ignore_errors=True)  # an earlier build's files may be gone by now
        for file in _files(*_TREE):
            _write(package / "_source" / file, file.read_bytes())
        for file in _files(*_CODE, "tools/__init__.py", "tools/command.py"):
            _write(package / file, _rewritten(file))
        _write(package / "__init__.py", _rewritten(Path("tools/package.py")))
        _write(package / "py.typed", b"")

    def get_source_files(self) -> list[str]:
        """What a source distribution must hold."""
        return [*super().get_source_files(), *map(str, _files(*_TREE))]


def _files(*patterns: str) -> list[Path]:
    found = (file for pattern in patterns for file in Path().glob(pattern))
    return [file for file in found if not file.parts[0].startswith(".")]


def _rewritten(file: Path) -> bytes:
    return re.sub(rb"(?m)^(\s*from )(common\b)", rb"\1%b.\2" % _NAME.encode(), file.read_bytes())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
