"""Scans that are turned, negative, blank, faint or in columns."""

import re

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from common.formats.images import read_image, write_image
from htr import evaluate, predict
from htr.formats.rendering import verso_of
from htr.formats.scans import read_document
from htr.metrics import error_rate
from htr.pages.pose import Pose

from .conftest import train_here
from .test_reading import results

WORDS = "nous avons recu votre lettre et la maison sera vendue dans le mois de mars au notaire"
POSES = [Pose(90), Pose(180), Pose(270), Pose(0, True), Pose(270, True)]


def drawn(ink=30, seed=0, words=6):
    page, rng = Image.new("L", (640, 720), 230), np.random.default_rng(seed)
    lines = [" ".join(rng.choice(WORDS.split(), words)) for _ in range(9)]
    for row, text in enumerate(lines):
        ImageDraw.Draw(page).text((50, 90 + 60 * row), text, ink, ImageFont.load_default(28))
    return np.array(page), "\n".join(lines)


def scanned(page, pose):
    """The scan that `pose` sets upright."""
    return np.ascontiguousarray(np.rot90(255 - page if pose.negative else page, -pose.turned // 90))


@pytest.fixture(scope="module")
def read():
    return predict.load_predictor("latin")


@pytest.fixture(scope="module")
def read_whole(tmp_path_factory):
    folder, (page, text) = tmp_path_factory.mktemp("pages"), drawn()
    write_image(folder / "scans/a.png", page)
    (folder / "scans/a.txt").write_text(text)
    flags = ["--data", folder / "scans", "--max-steps", 0, "--out", folder / "run"]
    train_here("--cfg", "finetune_pages", *flags)
    return predict.load_predictor(folder / "run/checkpoints/last.pt")


@pytest.mark.parametrize("pose", [Pose(), *POSES], ids=str)
def test_a_page_reads_the_same_any_way_up_and_its_words_lie_on_their_ink(read, pose):
    page, text = drawn()
    row = read(scan := scanned(page, pose))
    assert (row["turned"], row["negative"]) == pose
    assert error_rate(text, row["text"]) < 0.03
    covered = np.zeros_like(scan)
    for word in row["words"]:
        cv2.fillPoly(covered, [np.array(word["outline"], np.int32)], (1,))
    is_ink = scanned(page, pose._replace(negative=False)) < 128
    assert covered[is_ink].mean() > 0.95 and covered.mean() < 0.4


@pytest.mark.parametrize("pose", POSES, ids=str)
def test_so_it_does_for_a_page_model(read_whole, pose):
    page, text = drawn()
    row = read_whole(scanned(page, pose))
    assert (row["turned"], row["negative"]) == pose and error_rate(text, row["text"]) < 0.1


@pytest.mark.parametrize("kind", ["page", "alto"])
@pytest.mark.parametrize("pose", [Pose(180), Pose(90, True)], ids=str)
def test_its_xml_describes_the_scan_as_it_lies(pose, kind, tmp_path):
    page, text = drawn()
    write_image(scan := tmp_path / "in/p.png", pixels := scanned(page, pose))
    results(predict, "latin", tmp_path, scan, "--out", tmp_path / "out", "--format", kind)
    xml = tmp_path / "out/p.xml"
    assert read_document(xml).size == pixels.shape[::-1]
    again = results(predict, "latin", tmp_path, xml, "--image-root", scan.parent)
    assert error_rate(text, "\n".join(line["text"] for line in again)) < 0.03
    scores = results(evaluate, "latin", tmp_path, "--data", xml, "--image-root", scan.parent)
    assert scores["cer"] < 0.03


@pytest.mark.parametrize("share", [0.1, 0.2, 0.35])
def test_ink_that_shows_through_is_no_text(read, read_whole, share):
    verso = verso_of(drawn()[0], share)
    assert read(verso)["text"] == read(np.rot90(verso, 2))["text"] == ""
    assert read_whole(verso)["text"] == ""


def test_nor_between_the_lines_of_this_side(read):
    (front, text), behind = drawn(), np.roll(verso_of(drawn(seed=1)[0]), 30, axis=0)
    assert error_rate(text, read(np.minimum(front, behind))["text"]) < 0.03


@pytest.mark.parametrize("seed", range(3))
def test_nor_are_stains_and_noise(read, seed):
    rng = np.random.default_rng(seed)
    stains = cv2.resize(rng.normal(size=(18, 16)), (640, 720), interpolation=cv2.INTER_CUBIC)
    paper = 220 - 60 * (stains > 1.2) + rng.normal(0, 4 + 12 * seed, stains.shape)
    assert read(paper.clip(0, 255).astype(np.uint8))["text"] == ""


def test_faint_pencil_is_read_alone_and_beside_ink(read):
    pencil, text = drawn(ink=200)
    assert error_rate(text, read(pencil)["text"]) < 0.05
    mixed = np.concatenate([drawn()[0][:380], pencil[380:]])
    assert error_rate(text, read(mixed)["text"]) < 0.05


def test_a_hole_cuts_no_line_in_two(read):
    page, _ = drawn()
    cv2.circle(page, (220, 345), 40, (245,), cv2.FILLED)
    assert len(read(page)["lines"]) == 9


def test_columns_are_read_one_after_the_other(read, read_whole):
    (left, first), (right, second) = drawn(words=3), drawn(seed=1, words=3)
    page = np.concatenate([left[:, :380], right[:, :380]], axis=1)
    for reader in (read, read_whole):
        assert error_rate(f"{first}\n{second}", reader(page)["text"]) < 0.05


def test_the_log_names_the_page_that_is_read_badly(tmp_path, caplog):
    page, _ = drawn()
    write_image(tmp_path / "in/clear.png", page)
    write_image(tmp_path / "in/mirrored.png", page[:, ::-1])
    results(predict, "latin", tmp_path, tmp_path / "in")
    assert re.search(r"1 of 2 are probably read badly.*mirrored\.png.*fine-tune", caplog.text)
    assert "clear.png" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["english_hand", "german_typed", "french_table", "italian_spread"])
def test_a_real_page_is_set_upright_and_its_verso_is_blank(read, real_data, name):
    page = read_image(min((real_data / "htr/other_pages" / name).glob("*.jpg")), "L")
    for pose in (Pose(), Pose(90), Pose(180, True)):
        row = read(scanned(page, pose))
        assert (row["turned"], row["negative"]) == pose
    assert read(verso_of(page))["text"] == ""
