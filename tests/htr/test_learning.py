"""The learning runs that the README's figures come from."""

import json

import pytest

from tests.processes import history, run, summary

pytestmark = pytest.mark.slow


def test_the_demo_learns_to_read_unseen_pages(tmp_path):
    run("htr/train.py", "--out", tmp_path, timeout=1800)
    assert history(tmp_path, "val")[0]["cer"] > 0.3
    assert summary(tmp_path)["last"]["cer"] < 0.10


def test_the_small_recipe_reads_unseen_real_lines(real_data, tmp_path):
    lines, scores = real_data / "htr/bronod_lines", tmp_path / "scores.json"
    recipe = ["--cfg", "htr/configs/small.py", "--data", lines / "train.txt"]
    run("htr/train.py", *recipe, "--out", tmp_path, ranks=2, timeout=3600)
    last = tmp_path / "checkpoints/last.pt"
    run("htr/evaluate.py", "--checkpoint", last, "--data", lines / "val.txt", "--json", scores)
    assert json.loads(scores.read_text())["cer"] <= 0.13
