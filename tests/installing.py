"""The package, built and installed into an environment of its own."""

import shutil
import sysconfig

import pytest

from .processes import ROOT, run_fresh


def install(source, venv, *flags):
    """A new environment that holds the package, and borrows the requirements from this one."""
    run_fresh("-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = ["-m", "pip", "--python", venv / "bin/python", "install"]
    run_fresh(*pip, "--no-deps", "--no-build-isolation", *flags, source)
    return venv / "bin/vision-recipes", packages


def copy_of_clone(folder):
    litter = shutil.ignore_patterns(".*", "runs", "build", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, folder / "source", ignore=litter)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from a copy, since building leaves files beside the source."""
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_of_clone(folder)
    run_fresh("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, source)
    return next(folder.glob("vision_recipes-*.whl"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("venv"))
