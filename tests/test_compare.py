import json
import re
import statistics

import pytest
from PIL import Image

from common.errors import UserError
from tools.compare import Options, compare

from .common.test_run import train
from .processes import summary


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    for rate in (0.1, 0.02):
        for seed in range(3 if rate == 0.1 else 1):
            train(folder / f"lr {rate}" / f"seed{seed}", lr=rate, seed=seed, val_fraction=0.1)
    return folder


def table(capsys, tmp_path, *runs):
    compare(Options(runs=runs, plot=tmp_path / "curves.png"))
    rows = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()]
    return {name: cells for name, *cells in rows}


def test_seeds_are_joined_and_only_differing_options_are_shown(sweep, capsys, tmp_path):
    rows = table(capsys, tmp_path, sweep, sweep / "lr 0.1/seed1")
    assert rows[""] == ["lr 0.02/seed0", "lr 0.1/seed0 +2"]
    assert {name: cells for name, cells in rows.items() if name.startswith("--")} == {
        "--lr": ["0.02", "0.1"],
        "--seed": ["0", "0 1 2"],
    }
    losses = [summary(run)["best"]["loss"] for run in sweep.glob("lr 0.1/*")]
    shown = [float(number) for number in rows["best loss"][1].split(" ± ")]
    assert shown == pytest.approx([statistics.mean(losses), statistics.stdev(losses)], rel=0.01)
    assert Image.open(tmp_path / "curves.png").width > 500


def test_a_stopped_run_is_not_averaged_with_finished_ones(sweep, capsys, caplog, tmp_path):
    train(tmp_path / "short", lr=0.1, seed=7, val_fraction=0.1, max_steps=1)
    rows = table(capsys, tmp_path, sweep / "lr 0.1", tmp_path / "short")
    assert rows["--seed"] == ["0 1 2", "7"] and "short is not finished: stopped" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no run"),
        ('{"status": "fini', r"summary\.json is damaged"),
        ("[]", r"summary\.json is damaged"),
        (json.dumps({"format_version": 2, "status": "finished"}), "Update vision-recipes"),
    ],
)
def test_what_is_no_run_is_named(content, message, capsys, tmp_path):
    if content:
        (tmp_path / "summary.json").write_text(content)
    with pytest.raises(UserError, match=message):
        table(capsys, tmp_path, tmp_path)
