import functools

import pytest

from tests.processes import run

from .runs import short_run

STEPS = 60


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """For a task, the folder of a short run on two ranks."""

    @functools.cache
    def folder(task):
        out = tmp_path_factory.mktemp(task)
        run(f"{task}/train.py", *short_run(out, STEPS), ranks=2)
        return out

    return folder
