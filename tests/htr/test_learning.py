"""The recipes learn."""

import json
import re

import cv2
import numpy as np
import pytest

from common.formats.images import read_image, write_image
from htr.formats.samples import open_samples
from tests.processes import history, run, summary

pytestmark = pytest.mark.slow


def test_the_demo_learns_to_read_unseen_pages(tmp_path):
    run("htr/train.py", "--out", tmp_path, timeout=1800)
    assert history(tmp_path, "val")[0]["cer"] > 0.3
    assert summary(tmp_path)["last"]["cer"] < 0.10


@pytest.fixture(scope="module")
def small_model(real_data, tmp_path_factory):
    out, lines = tmp_path_factory.mktemp("small"), real_data / "htr/bronod_lines/train.txt"
    recipe = ["--cfg", "small", "--data", lines, "--val-fraction", 0.06]
    run("htr/train.py", *recipe, "--out", out, ranks=2, timeout=3600)
    return out / "checkpoints/last.pt"


def cer_of(model, data, tmp_path, *flags):
    scores = tmp_path / "scores.json"
    run("htr/evaluate.py", "--checkpoint", model, "--data", data, "--json", scores, *flags)
    return json.loads(scores.read_text())["cer"]


def test_the_small_recipe_reads_unseen_real_lines_and_a_language_model_helps(
    small_model, real_data, tmp_path
):
    lines = real_data / "htr/bronod_lines"
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\n".join(one.text for one in open_samples(lines / "train.txt")), "utf-8")
    greedy = cer_of(small_model, lines / "val.txt", tmp_path)
    guided = cer_of(small_model, lines / "val.txt", tmp_path, "--language-model", corpus)
    print(f"CER {greedy:.4f} greedy, {guided:.4f} with the language model")
    assert greedy <= 0.13 and guided <= 0.7 * greedy


def test_a_sloped_real_page_reads_as_the_level_one(small_model, real_data, tmp_path):
    source, rates = real_data / "htr/bronod_page", {}
    scan, xml = read_image(source / "0006.jpg", "L"), (source / "page/0006.xml").read_text("utf-8")
    height, width = scan.shape
    for degrees in (0, -5, 3, 5):
        turn = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)

        def turned(match, turn=turn):
            points = np.array(re.findall(r"-?\d+", match[1]), float).reshape(-1, 2)
            moved = (points @ turn[:, :2].T + turn[:, 2]).round().astype(int)
            return 'points="{}"'.format(" ".join(f"{x},{y}" for x, y in moved))

        export, lines = tmp_path / f"export{degrees}", tmp_path / f"lines{degrees}"
        pixels = cv2.warpAffine(scan, turn, (width, height), borderValue=int(np.median(scan)))
        write_image(export / "0006.jpg", pixels)
        (export / "0006.xml").write_text(re.sub(r'points="([^"]*)"', turned, xml), "utf-8")
        run("htr/prepare.py", "--data", export, "--out", lines)
        rates[degrees] = cer_of(small_model, lines, tmp_path)
    print(rates)
    assert max(rates.values()) <= rates[0] + 0.02
