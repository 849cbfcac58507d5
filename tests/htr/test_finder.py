"""The line finder's parts, and training one."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.config import load_config
from common.errors import UserError
from htr.finder.finding import load_finder, reading_order, trace_baselines
from htr.finder.metrics import count_matches, score_matches
from htr.options import FinderConfig
from htr.train_finder import train_finder
from tests.processes import assert_same_bits, checkpoint, history, run

from . import cases


def level(left, right, y):
    return np.array([(left, y), (right, y)], float)


def test_tracing_bridges_a_word_s_gap_but_no_gutter():
    heat, xs = np.zeros((60, 200), np.float32), np.arange(10, 190)
    curve = np.stack([xs, 40 + 4 * np.sin(xs / 30)], 1)
    for line in (level(10, 50, 10), level(55, 90, 10), level(120, 190, 10), curve):
        cv2.polylines(heat, [line.round().astype(np.int32)], False, (1,), 2)
    found = trace_baselines(heat)
    expected = [2 * line for line in (level(10, 90, 10), level(120, 190, 10), curve)]
    assert count_matches(found, expected, height=400) == (3, 3, 3)


def test_lines_are_matched_one_to_one():
    marked = [level(0, 100, 10), level(120, 220, 10), level(0, 220, 50)]
    merged, halves = level(0, 220, 12), [level(0, 100, 50), level(110, 220, 50)]
    assert count_matches([merged, *halves], marked, 900) == (1, 3, 3)
    assert count_matches([level(0, 220, 56)], marked, 900)[0] == 0
    scores = score_matches([(1, 3, 3), (4, 4, 7), count_matches([], [], 900)])
    assert (scores["found"], scores["false"]) == (0.5, 2 / 7)


def column(left, right, rows):
    return [level(left, right, 30 * row) for row in rows]


LAYOUTS = {
    "two columns between a heading and a foot": [
        column(100, 700, [0]),
        column(0, 350, range(1, 8)),
        column(400, 800, range(1, 8)),
        column(0, 800, [9]),
    ],
    "two cells that ran together": [
        column(0, 150, [0, 1, 2, 4, 5, 6]),
        column(200, 800, range(3)) + column(0, 800, [3]) + column(200, 800, range(4, 7)),
    ],
    "a letter": [
        column(500, 800, [0])
        + column(0, 800, range(3, 9))
        + column(0, 150, [9])
        + column(550, 800, [11])
    ],
    "a row in two parts": [
        [level(0, 800, 0), level(0, 300, 33), level(400, 800, 28), level(0, 800, 60)]
    ],
}


@given(st.sampled_from(sorted(LAYOUTS)), st.floats(-0.1, 0.1), st.booleans(), st.randoms())
def test_the_order_knows_columns_on_a_turned_page(name, turn, right_to_left, rng):
    lines = [line for block in LAYOUTS[name] for line in block]
    lines = [line[::-1] * (-1, 1) for line in lines] if right_to_left else lines
    turning = np.array([(np.cos(turn), np.sin(turn)), (-np.sin(turn), np.cos(turn))])
    shuffled = rng.sample(range(len(lines)), len(lines))
    blocks = reading_order([lines[n] @ turning for n in shuffled], 30, right_to_left)
    assert [shuffled[n] for block in blocks for n in block] == list(range(len(lines)))
    assert list(map(len, blocks)) == list(map(len, LAYOUTS[name]))


@pytest.fixture
def marked(tmp_path):
    for name in "ab":
        cases.thin_outlines(tmp_path / "export" / name)
    return tmp_path / "export"


def train_here(*flags):
    train_finder(load_config(FinderConfig, args=["--device", "cpu", *map(str, flags)]))


def test_training_goes_on_from_the_shipped_finder(marked, tmp_path):
    flags = ["--data", marked, "--val-fraction", 0.5, "--steps", 2, "--batch-size", 2]
    train_here(*flags, "--out", tmp_path / "run")
    (row,) = history(tmp_path / "run", "val")
    assert (row["found"], row["false"], row["count"]) == (1, 0, 4)
    own, shipped = (load_finder(f).model for f in (tmp_path / "run/checkpoints/last.pt", "finder"))
    assert not torch.equal(own.output[1].weight, shipped.output[1].weight)


def test_pages_without_baselines_are_refused(tmp_path):
    cases.half_transcribed(tmp_path / "in")
    with pytest.raises(UserError, match="has baselines"):
        train_here("--data", tmp_path / "in", "--out", tmp_path / "run")


@pytest.mark.guard
def test_it_resumes_exactly_on_three_ranks(marked, tmp_path):
    flags = ["htr/train_finder.py", "--data", marked, "--steps", 4, "--batch-size", 3, "--out"]
    run(*flags, tmp_path / "straight", ranks=3)
    run(*flags, tmp_path / "resumed", "--max-steps", 2, ranks=3)
    run(*flags, tmp_path / "resumed", ranks=3)
    straight, resumed = checkpoint(tmp_path / "straight"), checkpoint(tmp_path / "resumed")
    assert_same_bits(resumed, straight, "model", "optimizer")


@pytest.mark.slow
def test_it_learns_from_scratch(marked, tmp_path):
    flags = ["--data", marked, "--val-fraction", 0.5, "--steps", 120, "--batch-size", 2]
    train_here(*flags, "--init", "None", "--lr", 0.01, "--out", tmp_path / "run")
    assert history(tmp_path / "run", "val")[-1]["f1"] == 1
