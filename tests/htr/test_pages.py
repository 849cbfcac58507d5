"""Composed pages, joined rows, and finding a scan's scale."""

import dataclasses
import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.config import load_config
from common.data import StepLoader, StepSampler
from common.errors import UserError
from common.formats.images import read_image, write_image
from htr import evaluate
from htr.ctc import decode
from htr.dataset import open_data
from htr.formats.scans import read_document
from htr.options import Config
from htr.pages.composing import compose, is_line
from htr.pages.framing import PageCanvas, fit_sag
from htr.predict import load_predictor
from htr.unfolding import join_rows
from htr.weights import build_network
from tests.processes import checkpoint

from .conftest import assert_resumes_on_three_ranks_and_exports, draw_line, random_texts, train_here
from .test_reading import results

TINY = ["--stages", 8, 16, 16, "--context-channels", 32, "--context-layers", 1]
ROWS = ["--cfg", "pages", *TINY, "--grow-every", 2]
UNFOLDED = ["--cfg", "unfolded", *TINY, "--width", 128, "--layers", 2, "--unfold", 0, 40, 4]
GATED = {"layers": 2, "channels": ((0, 4),), "pool": (0, 1), "narrow": (), "stem_channels": 2}
RESIDUAL = {"encoder": "residual", "stages": (4, 4, 4), "context_channels": 6}


def config(*flags):
    return load_config(Config, args=list(map(str, flags)))


def stacked(texts, tops):
    images = [draw_line(text, seed) for seed, text in enumerate(texts)]
    page = np.full((tops[-1] + 40, 200), 255, np.uint8)
    for image, top in zip(images, tops, strict=True):
        scale = 32 / len(image)
        line = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        line = (line * (255 / np.median(line))).clip(0, 255)
        page[top : top + 32, 8 : 8 + line.shape[1]] = line
    return page


@pytest.mark.parametrize("encoder", [GATED, RESIDUAL])
@given(st.integers(32, 120), st.integers(8, 60))
def test_a_page_of_any_size_gets_the_layout_s_positions_and_probabilities(encoder, height, width):
    cfg = Config(height=32, unfold=(), join_rows=True, **encoder)
    found = build_network(cfg, 5).eval()(torch.rand(2, 1, height, width))
    assert found.shape == (2, cfg.layout.positions((height, width)), 5)
    torch.testing.assert_close(found.exp().sum(2), torch.ones(found.shape[:2]))


@pytest.mark.parametrize("encoder", [GATED, RESIDUAL])
def test_on_one_line_joined_rows_are_the_line_model(encoder):
    cfg = Config(height=32, unfold=(), **encoder)
    lines = build_network(cfg, 5).eval()
    rows = build_network(dataclasses.replace(cfg, join_rows=True), 5).eval()
    assert rows.load_state_dict(lines.state_dict(), strict=False) == (["votes.weight"], [])
    image = torch.rand(1, 1, 32, 40)
    torch.testing.assert_close(
        rows(image)[:, :-1].exp(), lines(image).softmax(2), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("first", [0, 1, 2])
def test_a_line_that_two_rows_see_almost_equally_is_read_once(first):
    classes = torch.zeros(1, 9, 4, dtype=torch.long)
    classes[0, first : first + 2], classes[0, 7] = torch.tensor([2, 0, 3, 3]), torch.tensor(4)
    votes = torch.zeros(1, 9, 4)
    votes[0, first, 0] = 0.1
    logits = 9.0 * torch.nn.functional.one_hot(classes, 5)
    read = decode(join_rows(logits, votes, decided=True)[0]).classes
    assert "".join("_ abc"[number] for number in read).split() == ["ab", "c"]


@given(st.integers(2, 6), st.integers(0, 1000))
def test_composed_lines_are_whole_and_in_order(count, seed):
    lines = [np.full((32, 40 + 90 * n, 1), 255, np.uint8) for n in range(count)]
    for line in lines:
        line[12:20] = 0
    ink = compose(lines, np.random.default_rng(seed), 0)[..., 0] < 128
    _, _, boxes, _ = cv2.connectedComponentsWithStats(ink.astype(np.uint8))
    assert sorted(boxes[1:, 2]) == boxes[1:, 2].tolist() == [line.shape[1] for line in lines]


def test_pages_gain_lines_with_the_step_however_the_batches_are_shared(lines):
    images = open_data(config(*ROWS, "--data", lines), None).images

    def texts(start, **sharing):
        sampler = StepSampler(len(images), 60, **sharing)  # two steps in an epoch
        steps = StepLoader(images, sampler, torch.device("cpu"), 0, list).steps(start, 7)
        return [[images.alphabet.decode(t) for batch in step for _, t in batch] for step in steps]

    straight = texts(0)
    assert [{len(text.split()) for text in step} for step in straight] == [
        {count} for count in (1, 1, 2, 2, 3, 3, 3)
    ]
    assert texts(3, ranks=3, rank=1) == [step[20:40] for step in straight[3:]]


@pytest.mark.parametrize(
    ("size", "text", "expected"),
    [
        ((32, 600), "ab" * 35, True),
        ((200, 500), "word", True),
        ((100, 600), "ab" * 100, False),
        ((100, 600), "a\nb", False),
        ((3000, 2000), "7", False),
    ],
)
def test_a_line_is_told_from_a_passage(size, text, expected):
    assert is_line(size, text, config("--cfg", "pages", "--data", "x")) == expected


def test_the_sag_levels_lines_that_fan_out():
    x = np.linspace(-1, 1, 200)
    lines = [np.stack([x, y + (0.03 + 0.02 * y) * x + 0.01 * x**2], 1) for y in (-0.8, 0, 0.3, 0.8)]
    sag = fit_sag(lines)
    for line in lines:
        assert np.ptp(line[:, 1] - np.polynomial.polynomial.polyval2d(*line.T, sag)) < 0.004


@pytest.fixture(scope="module")
def rows_model(lines, tmp_path_factory):
    out, flags = tmp_path_factory.mktemp("rows"), ["--lr", 0.024, "--warmup-steps", 5]
    train_here(*ROWS, *flags, "--grow-every", 70, "--steps", 220, "--data", lines, "--out", out)
    return out / "checkpoints/last.pt"


@pytest.mark.guard
def test_from_lines_alone_it_reads_a_taller_page_with_its_line_breaks(rows_model, tmp_path):
    texts = random_texts(8, seed=5)
    write_image(tmp_path / "pages/a.png", stacked(texts, [3, 37, 80, 113, 190, 229, 266, 311]))
    (tmp_path / "pages/a.txt").write_text("\n".join(texts), encoding="utf-8")
    read = load_predictor(rows_model, find_lines="never")(tmp_path / "pages/a.png")["text"]
    assert len(read.split("\n")) == 8 and len(set(read.split("\n")) & set(texts)) >= 5
    flags = ["--data", tmp_path / "pages", "--find-lines", "never"]
    assert results(evaluate, rows_model, tmp_path, *flags)["cer"] < 0.1


@pytest.mark.guard
def test_a_gated_line_model_starts_one_on_lines_and_pages_together(line_model, lines, tmp_path):
    write_image(tmp_path / "page.png", np.tile(stacked(["xo", "ox"], [5, 45]), (6, 1)))
    (tmp_path / "page.txt").write_text("xo\nox\n" * 6)
    listed = [tmp_path / "page.png", *sorted(lines.glob("*.png"))[:4]]
    (tmp_path / "all.txt").write_text("".join(f"{path}\n" for path in listed))
    data = ["--data", tmp_path / "all.txt", "--val-data", listed[1], "--out", tmp_path / "run"]
    train_here("--cfg", "pages", "--init", line_model, *data, "--steps", 2, "--page-lines", 40)
    log, saved = (tmp_path / "run/log.txt").read_text(), checkpoint(tmp_path / "run")
    assert "3 lines and 1 pages" in log and "Not in the file" not in log
    assert (saved["config"]["encoder"], saved["config"]["join_rows"]) == ("gated", True)


def test_a_page_that_the_unfolding_has_no_room_for_is_refused_with_a_size_that_fits(lines):
    with pytest.raises(UserError, match=r"or use --unfold 0 (\d+) 4") as error:
        open_data(config(*UNFOLDED, "--unfold", 0, 12, 4, "--data", lines), None)
    advice = str(error.value).split("or use ")[1][:-1].split()
    open_data(config(*UNFOLDED, *advice, "--data", lines), None)


@pytest.mark.guard
def test_a_real_scan_gets_one_size_and_level_lines_at_any_resolution_and_slope(real_data):
    scan = read_image(real_data / "htr/bronod_page/0006.jpg", "L")
    canvas, sharpness, scales = PageCanvas(32, 2048, 32, False, True, None, "finder"), [], []
    for zoom, degrees in ((1, 0), (0.4, 0), (0.7, 3)):
        small = cv2.resize(scan, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        turn = cv2.getRotationMatrix2D(np.divide(small.shape[::-1], 2), degrees, 1)
        small = cv2.warpAffine(small, turn, small.shape[::-1], borderMode=cv2.BORDER_REPLICATE)
        scales.append(zoom * canvas.frame(small).scale)
        sharpness.append(np.diff(canvas.fit(small).mean((1, 2))).std())
    assert max(scales) < 1.08 * min(scales) and min(sharpness) > 0.8 * sharpness[0]


@pytest.mark.guard
@pytest.mark.parametrize("recipe", [ROWS, UNFOLDED], ids=["rows", "unfolded"])
def test_it_resumes_exactly_on_three_ranks_and_exports(recipe, lines, tmp_path):
    assert_resumes_on_three_ranks_and_exports([*recipe, "--grow-every", 2], lines, tmp_path)


@pytest.mark.slow
def test_a_real_page_s_text_alone_teaches_the_shipped_reader(real_data, tmp_path):
    xml = real_data / "htr/cremma_pages/lettre-soeur-marie/01R_P1S3SS2P118_001.xml"
    write_image(tmp_path / "scans/a.jpg", read_image(xml.with_suffix(".jpg")))
    text = "\n".join(line.text for line in read_document(xml).lines)
    (tmp_path / "scans/a.txt").write_text(text, encoding="utf-8")
    data = ["--data", tmp_path / "scans"]
    train_here("--cfg", "finetune_pages", *data, "--steps", 30, "--out", tmp_path / "run")
    before = results(evaluate, "latin", tmp_path, *data)["cer"]
    after = results(evaluate, tmp_path / "run/checkpoints/last.pt", tmp_path, *data)["cer"]
    assert after < 0.5 * before
    assert json.loads((tmp_path / "run/config.json").read_text())["config"]["writing_size"] == 11.03
