"""--profile and --wandb."""

import importlib.util
import json
import re
import time

import pytest
import torch

from common.errors import UserError
from common.runtime.timing import StepProfiler
from tests.processes import assert_same_bits, checkpoint, history

from .test_run import train


@pytest.mark.parametrize(("max_steps", "traced"), [(None, "4 to 6"), (2, "1 to 2")])
def test_profiling_shows_where_time_goes_and_changes_nothing(tmp_path, caplog, max_steps, traced):
    plain = train(tmp_path / "plain", max_steps=max_steps)
    profiled = train(tmp_path / "profiled", max_steps=max_steps, profile=True)
    assert_same_bits(checkpoint(profiled), checkpoint(plain), "model")
    names = {
        event["name"] for event in json.loads((profiled / "trace.json").read_text())["traceEvents"]
    }
    assert {"aten::addmm", "loading, or waiting for data"} <= names
    assert not (plain / "trace.json").exists() and f"in steps {traced}." in caplog.text
    shares = re.findall(r"([\d.]+)% +[\d.]+ ms", caplog.text)
    assert sum(map(float, shares)) == pytest.approx(100, abs=2)


def test_the_profile_gives_each_operation_the_time_that_it_took(tmp_path, caplog):
    profiler = StepProfiler(tmp_path / "trace.json", torch.device("cpu"), 0, 2)
    spent = []
    for step in range(2):
        profiler.reach(step)
        with torch.profiler.record_function("napping"):
            began = time.perf_counter()
            time.sleep(0.05)
            spent.append(1e3 * (time.perf_counter() - began))
    profiler.reach(2)
    share, listed = map(float, re.search(r"([\d.]+)% +([\d.]+) ms  napping", caplog.text).groups())
    whole = float(re.search(r"a step's ([\d.,]+) ms", caplog.text)[1].replace(",", ""))
    assert 0.99 * sum(spent) / 2 <= listed <= whole + 0.1  # each clock encloses the one before
    assert share == pytest.approx(100 * listed / whole, abs=0.5)


def test_wandb_gets_every_row_under_one_id_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "settings"))
    import wandb

    for max_steps in (2, 4):
        train(tmp_path, wandb="trial", max_steps=max_steps, val_fraction=0.1)
    wandb.teardown()
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{(tmp_path / 'wandb_id.txt').read_text()}.wandb"
    for row in history(tmp_path):
        records = (first if row["step"] <= 2 else second).read_bytes()
        assert f"{row['split']}/loss".encode() in records and repr(row["loss"]).encode() in records


def test_a_missing_wandb_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install wandb"):
        train(tmp_path / "run", wandb="trial")
    assert not (tmp_path / "run").exists()
