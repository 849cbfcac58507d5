"""Builds the installed package. pyproject.toml names `BuildPackage` as setuptools' build_py.

The source says `from common…`, so that a copied task folder works. Installed, `common` may be the
user's own, so the build rewrites those imports. The tree stays beside them, unchanged, in
`_source/`: the command runs it, and `new` copies from it.
"""

import re
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py

_NAME = "vision_recipes"


class BuildPackage(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, _NAME)
        shutil.rmtree(package, ignore_errors=True)  # an earlier build's files may be gone by now
        super().run()
        if self.editable_mode:
            return
        tree = package.rename(package.with_name("_source"))
        package.mkdir()
        tree = tree.rename(package / "_source")
        folders = ["common", *(script.parent.name for script in tree.glob("*/train.py"))]
        files = [file for folder in folders for file in (tree / folder).rglob("*.py")]
        for file in (*files, tree / "tools/__init__.py", tree / "tools/command.py"):
            _rewrite(file, package / file.relative_to(tree))
        _rewrite(tree / "tools/package.py", package / "__init__.py")
        (package / "py.typed").touch()


def _rewrite(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    text = re.sub(r"(?m)^(\s*from )(common\b)", rf"\1{_NAME}.\2", source.read_text("utf-8"))
    target.write_text(text, "utf-8")
