"""Lines and files as real archives have them."""

import re

import cv2
import numpy as np
import pytest

from common.errors import UserError
from common.formats.images import read_image, write_image
from htr.formats.scans import Scan, read_document

from . import cases
from .cases import APPLE, NOTE, PEARS
from .test_prepare import prepared, texts


def prepare_case(make, tmp_path, *flags):
    make(tmp_path / "in")
    return prepared(tmp_path / "in", tmp_path / "out", *flags)


def likeness(pixels, text, tmp_path):
    """How well the best place in `pixels` matches that text, drawn level."""
    cases.scan(tmp_path / "level.png", (0, 0, text))
    level = read_image(tmp_path / "level.png", "L")
    rows, columns = (np.flatnonzero((level < 128).any(axis)) for axis in (1, 0))
    ink = level[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    padded = np.pad(pixels, 30, constant_values=245)
    pair = (cv2.GaussianBlur(each, (0, 0), 1) for each in (padded, ink))
    return cv2.matchTemplate(*pair, cv2.TM_CCOEFF_NORMED).max()


@pytest.mark.parametrize(
    ("make", "expected"),
    [(cases.turned_lines, [APPLE, PEARS, NOTE, PEARS]), (cases.baselines_only, [APPLE, PEARS])],
)
def test_lines_come_out_level_upright_and_snug(make, expected, tmp_path):
    samples = prepare_case(make, tmp_path)
    assert texts(samples) == expected
    for image, text in samples:
        pixels = read_image(image, "L")
        assert len(pixels) < 46 and likeness(pixels, text, tmp_path) > 0.9


def points_of(array):
    return " ".join(f"{x:.0f},{y:.0f}" for x, y in array)


@pytest.mark.parametrize("marks", ["both", "baseline", "outline", "leftwards"])
@pytest.mark.parametrize("degrees", [-20, 4, 85])
def test_a_turned_line_is_levelled_by_whatever_marks_it(degrees, marks, tmp_path):
    cases.scan(tmp_path / "p.png", (230, 380, PEARS))
    turn = cv2.getRotationMatrix2D((400, 400), degrees, 1)
    level = read_image(tmp_path / "p.png", "L")
    write_image(tmp_path / "in/p.png", cv2.warpAffine(level, turn, (800, 800), borderValue=245))
    outline = np.array([(230, 380, 1), (570, 380, 1), (570, 420, 1), (230, 420, 1)]) @ turn.T
    baseline = np.array([(230, 410, 1), (570, 410, 1)]) @ turn.T
    baseline = baseline[::-1] if marks == "leftwards" and degrees < 45 else baseline
    geometry = f'<Coords points="{points_of(outline)}"/>' * (marks != "baseline")
    geometry += f'<Baseline points="{points_of(baseline)}"/>' * (marks != "outline")
    cases.page(tmp_path / "in/p.xml", cases.region("r", cases.line("l", geometry, PEARS)))
    pixels = read_image(prepared(tmp_path / "in", tmp_path / "out")[0].image, "L")
    assert len(pixels) < 50 and likeness(pixels, PEARS, tmp_path) > 0.85


def test_a_line_on_an_arc_is_straightened(tmp_path):
    cases.scan(tmp_path / "flat.png", (100, 50, NOTE))
    radius, (y, x) = 300, np.mgrid[:800, :800].astype(np.float32)  # the baseline is the circle
    along = 340 + radius * np.arctan2(x - 400, 500 - y)
    down = 80 + radius - np.hypot(x - 400, 500 - y)
    flat = read_image(tmp_path / "flat.png", "L")
    write_image(
        tmp_path / "in/p.png", cv2.remap(flat, along, down, cv2.INTER_CUBIC, borderValue=245)
    )

    def arc(row):
        angles, distance = (np.linspace(100, 580, 13) - 340) / radius, radius + 80 - row
        return np.stack([400 + distance * np.sin(angles), 500 - distance * np.cos(angles)], 1)

    geometry = f'<Coords points="{points_of([*arc(50), *arc(90)[::-1]])}"/>'
    geometry += f'<Baseline points="{points_of(arc(80))}"/>'
    cases.page(tmp_path / "in/p.xml", cases.region("r", cases.line("l", geometry, NOTE)))
    for cut, tallest in (("outline", 50), ("even", 2.5 * 28)):  # the font has 28 pixels
        pixels = read_image(prepared(tmp_path / "in", tmp_path / cut, "--cut", cut)[0].image, "L")
        assert len(pixels) < tallest and likeness(pixels, NOTE, tmp_path) > 0.85


def test_a_strip_leads_back_to_the_scan(tmp_path):
    cases.turned_lines(tmp_path)
    document = read_document(tmp_path / "p.xml")
    strip = Scan.open(document, tmp_path / "p.png", "L", "outline").strip(document.lines[2])
    first_half = [(20, 680), (20, 440), (60, 440), (60, 680)]  # it is read upwards
    np.testing.assert_allclose(strip.quadrilateral(0, 0.5), first_half, atol=2)


@pytest.mark.parametrize("unit", ["pages", "regions"])
def test_ink_without_a_transcript_is_blanked(unit, tmp_path):
    (sample,) = prepare_case(cases.half_transcribed, tmp_path, "--unit", unit)
    pixels = read_image(sample.image, "L")
    assert sample.text == APPLE and pixels[50:90].min() < 50 and pixels[100:].min() > 200
    xml = tmp_path / "in/p.xml"
    xml.write_text(xml.read_text().replace(cases.box(100, 150), ""))
    with pytest.raises(UserError, match="no outline to blank it by"):
        prepared(tmp_path / "in", tmp_path / "out", "--unit", unit)


@pytest.mark.parametrize(
    ("make", "unit", "expected"),
    [
        (cases.alto_spaces, "lines", ["apples, pears."]),
        (cases.alto_line_order, "pages", [f"{APPLE}\n{PEARS}"]),
        (cases.table, "pages", ["wheat\n1801\nbarley\n1802"]),
        (cases.jpeg2000, "lines", [APPLE, PEARS]),
    ],
)
def test_texts_are_joined_and_ordered_as_the_file_says(make, unit, expected, tmp_path):
    assert texts(prepare_case(make, tmp_path, "--unit", unit)) == expected


def test_a_scan_is_taken_from_the_folder_that_its_name_has(tmp_path):
    (sample,) = prepare_case(cases.scan_in_folder, tmp_path)
    assert likeness(read_image(sample.image, "L"), PEARS, tmp_path) > 0.9


def test_iams_table_of_lines_is_read_and_not_rendered(tmp_path):
    cases.iam_lines(iam := tmp_path / "iam")
    table, root = iam / "ascii/lines.txt", ["--image-root", iam / "lines"]
    both = prepared(table, tmp_path / "all")
    assert texts(both) == ["The cat sat down", "on a warm stone ."]
    original = read_image(iam / "lines/z01/z01-000/z01-000-01.png", "L")
    assert np.array_equal(read_image(both[1].image, "L"), original)
    only = prepared(table, tmp_path / "one", *root, "--only", iam / "trainset.txt")
    assert texts(only) == ["The cat sat down"]
    with pytest.raises(UserError, match="--image-root"):
        prepared(table, tmp_path / "none", "--image-root", iam)
    table.write_text(re.sub(r"150 12 40 110 .*", "150", table.read_text()))
    with pytest.raises(UserError, match=r"line 4: .* is not one of IAM's rows"):
        prepared(table, tmp_path / "all")
