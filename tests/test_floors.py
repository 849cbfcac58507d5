"""The oldest versions that the requirements allow."""

import sys

import pytest

from .processes import run_command, run_fresh

ON_THE_FLOORS = (
    *("tests/common", "tests/test_formats.py", "tests/test_predictors.py"),
    *("tests/test_defaults.py", "tests/face/test_identification.py", "tests/face/test_onnx.py"),
)


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest NumPy has no wheel for it")
def test_every_task_works_on_the_oldest_requirements(tmp_path):
    """It downloads about 3 GB, from the index that pip or uv is set to use."""
    run_fresh("-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run_command([python, "-m", "pip", "install", "uv"])
    oldest = ["--resolution", "lowest-direct", "--only-binary", ":all:"]
    run_command(
        [python, "-m", "uv", "pip", "install", *oldest, "-r", "requirements-test.txt"], timeout=1800
    )
    run_command([python, "-m", "pytest", "-q", "-n", "2", *ON_THE_FLOORS], timeout=1800)
