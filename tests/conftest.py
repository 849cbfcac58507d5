import gc
import json
import logging
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from common.doubts import going_on
from common.logs import warn_once

from .processes import ROOT

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


# Without it, each of a few hundred processes would compile our code again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


HAS_CARD = torch.cuda.is_available()


def pytest_collection_finish():
    gc.freeze()  # or every full collection visits all of torch


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow or guard")
    parser.addoption("--guard", action="store_true", help="run only the tests marked guard")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--guard"):
        items[:] = [item for item in items if item.get_closest_marker("guard")]
    for item in items:
        is_slow = item.get_closest_marker("slow") or item.get_closest_marker("guard")
        if is_slow and not (config.getoption("--slow") or config.getoption("--guard")):
            item.add_marker(pytest.mark.skip(reason="slow: run ./launch.sh test --slow"))
        if item.get_closest_marker("gpu") and not HAS_CARD:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only a test marked gpu sees a card, or TF32 would upset the others, and their fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        if HAS_CARD and not item.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(torch.cuda, "is_available", lambda: False)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the demos' data out of the user's cache, and a surrounding SLURM job out of the runs."""
    with pytest.MonkeyPatch.context() as patch:
        hub = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(hub)))
        folder = tmp_path_factory.getbasetemp()
        if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores, and the demos' data
            folder = folder.parent
            patch.setenv("OMP_NUM_THREADS", "1")
            torch.set_num_threads(1)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def seeded_and_logged(caplog):
    torch.manual_seed(0)
    caplog.set_level(logging.INFO, "vision_recipes")


@pytest.fixture(autouse=True)
def with_doubts():
    """A script that runs in this process leaves its --anyway behind, and what it has said once."""
    warn_once.cache_clear()
    with going_on(False):
        yield


@pytest.fixture(autouse=True)
def without_curves(request, monkeypatch):
    """Drawing them is half of a short run's time. Runs in processes of their own still do."""
    if not request.node.get_closest_marker("curves"):
        monkeypatch.setattr("common.runtime.history.History.draw", lambda self: None)


@pytest.fixture(scope="session")
def real_data():
    """The folder of small real data sets, which are not ours to ship."""
    folder = Path(os.environ.get("VISION_RECIPES_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real sample data: set VISION_RECIPES_DATA")
    return folder.resolve()


@pytest.fixture
def odd_name(monkeypatch):
    """A name that is not UTF-8. pytest's workers cannot report a log that holds it."""

    def escape(record):
        record.msg = ascii(record.msg)
        return True

    log = logging.getLogger("vision_recipes")
    monkeypatch.setattr(log, "filters", [*log.filters, escape])
    return os.fsdecode(b"caf\xe9")


@pytest.fixture(scope="session")
def small_clip(tmp_path_factory):
    open_clip, folder = pytest.importorskip("open_clip"), tmp_path_factory.mktemp("clip")
    shape = {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 16, "width": 8, "heads": 1, "layers": 1},
    }
    inputs = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.4, 0.3]}
    config = {"model_cfg": shape, "preprocess_cfg": inputs}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    torch.save(open_clip.CLIP(**shape).state_dict(), folder / "open_clip_pytorch_model.bin")
    return f"local-dir:{folder}"
