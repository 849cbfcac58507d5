"""Lines at the size of their writing, and what prepare.py records and remarks on."""

import json

import cv2
import numpy as np
import pytest

from common.errors import UserError
from common.formats.images import read_image
from htr import evaluate
from htr.formats.samples import find_origins, recorded_cut
from htr.formats.strips import measure_along
from tests.processes import checkpoint, history

from . import cases
from .conftest import train_here, write_lines
from .layouts import page_file, write_scan
from .test_prepare import prepared, texts
from .test_reading import results


def ink_rows(sample):
    return int((read_image(sample.image, "L") < 128).any(1).sum())


@pytest.mark.parametrize("cut", ["even", "outline"])
def test_an_outline_that_hugs_its_baseline_gives_whole_letters(tmp_path, cut, caplog):
    cases.thin_outlines(tmp_path / "in")
    samples = prepared(tmp_path / "in", tmp_path / "out", "--cut", cut)
    assert ink_rows(samples[1]) == pytest.approx(ink_rows(samples[3]), abs=1)
    assert ink_rows(samples[1]) > 22
    assert "line l1) has a sliver" in (tmp_path / "out/to_check.log").read_text()
    assert "sliver" in caplog.text


def test_an_outline_with_blank_paper_does_not_shrink_the_letters(tmp_path):
    cases.scan(tmp_path / "in/p.png", (100, 50, cases.APPLE), (100, 400, cases.APPLE))
    tight = cases.box(100, 50) + '<Baseline points="100,78 440,78"/>'
    loose = cases.box(100, 320, height=200) + '<Baseline points="100,428 440,428"/>'
    lines = (cases.line(f"l{n}", each, cases.APPLE) for n, each in enumerate([tight, loose]))
    cases.page(tmp_path / "in/p.xml", cases.region("r", *lines))

    def heights(cut):
        samples = prepared(tmp_path / "in", tmp_path / cut, "--cut", cut)
        return [len(read_image(sample.image, "L")) for sample in samples]

    assert heights("outline")[1] >= 200
    assert np.ptp(heights("even")) == 0 and 28 < heights("even")[0] < 60


@pytest.mark.parametrize("slant", [0, 8])
def test_the_rules_between_columns_do_not_change_the_size_of_faint_writing(slant):
    page = np.full((300, 900), 220, np.uint8)
    cv2.putText(page, "a man can name an acre", (330, 170), cv2.FONT_HERSHEY_SIMPLEX, 1.2, 170, 2)
    baselines = [np.array([[20.0, 170], [880, 170]])]
    (plain,) = measure_along(page, baselines, spacing=100)
    for x in (40, 120, 300):
        cv2.line(page, (x, 0), (x + slant, 300), 120, 4, cv2.LINE_AA)
    (ruled,) = measure_along(page, baselines, spacing=100)
    assert ruled.size == pytest.approx(plain.size, rel=0.1)
    assert ruled.middle == pytest.approx(plain.middle, abs=1)


@pytest.mark.parametrize(("first", "expected"), [("outline", "outline"), ("auto", "even")])
def test_a_folder_keeps_its_cut_and_hands_it_to_the_model(tmp_path, line_recipe, first, expected):
    cases.thin_outlines(tmp_path / "in")
    prepared(tmp_path / "in", out := tmp_path / "out", "--cut", first)
    prepared(tmp_path / "in", out)
    assert recorded_cut(out) == expected
    # A folder of 0.2.0 has no such entry.
    assert ("cut" in json.loads((out / "prepared.json").read_text())) == (expected == "even")
    train_here("--cfg", line_recipe, "--data", out, "--max-steps", 0, "--out", tmp_path / "run")
    assert checkpoint(tmp_path / "run")["config"]["cut"] == expected


def test_a_machine_s_reading_in_ocr4all_is_named(tmp_path, caplog):
    cases.ocr4all_predictions(tmp_path / "in")
    assert texts(prepared(tmp_path / "in", tmp_path / "out"))[0] == "salt"
    assert "'h0nev') has no text of index 0" in caplog.text and "'salt'" not in caplog.text


def test_regions_follow_an_order_that_stands_only_in_custom(tmp_path):
    cases.custom_region_order(tmp_path / "in")
    assert texts(prepared(tmp_path / "in", tmp_path / "out")) == [cases.APPLE, cases.PEARS]


@pytest.fixture
def two_writers(tmp_path):
    """Bo's transcripts are wrong in 3 of 13 characters."""
    for name, more in (("ann", {}), ("bo", {"texts": ["xoxo", "o<xx", "éxo<o"]})):
        boxes = write_scan(folder := tmp_path / "export" / name)
        (folder / "scan 1.xml").write_text(page_file(boxes, **more))
    return tmp_path / "export"


def test_a_writer_can_be_held_out(two_writers, line_recipe, tmp_path):
    samples = prepared(two_writers, out := tmp_path / "lines")
    origins = find_origins([sample.image for sample in samples], out)
    assert sorted(origin.folder for origin in origins) == ["ann"] * 3 + ["bo"] * 3
    flags = ["--cfg", line_recipe, "--data", out, "--steps", 1]
    train_here(*flags, "--val-folders", "bo", "--out", tmp_path / "run")
    assert history(tmp_path / "run", "val")[0]["count"] == 3
    with pytest.raises(UserError, match="Its folders are ann, bo"):
        train_here(*flags, "--val-folders", "cy", "--out", tmp_path / "other")


def test_an_export_is_scored_as_it_is_by_page_and_folder(two_writers, line_model, tmp_path):
    report = tmp_path / "report.html"
    scores = results(evaluate, line_model, tmp_path, "--data", two_writers, "--report", report)
    assert scores["count"] == 6 and scores["cer"] == pytest.approx(3 / 26)
    assert scores["cer_of_folder:ann"] == scores["cer_of_page:ann/scan 1"] == 0
    assert scores["cer_of_folder:bo"] == scores["cer_of_page:bo/scan 1"] == pytest.approx(3 / 13)
    assert report.read_text().count("<img") == 6 and "bo/scan 1" in report.read_text()

    prepared(two_writers, tmp_path / "lines", "--cut", "outline")
    assert results(evaluate, line_model, tmp_path, "--data", tmp_path / "lines") == pytest.approx(
        scores, rel=1e-4
    )


def test_a_bad_page_of_an_export_stops_the_scoring_or_is_counted(two_writers, line_model, tmp_path):
    (two_writers / "bo/scan 1.png").write_bytes(b"no image")
    with pytest.raises(UserError, match=r"scan 1\.png .*--skip-unreadable"):
        results(evaluate, line_model, tmp_path, "--data", two_writers)
    scores = results(evaluate, line_model, tmp_path, "--data", two_writers, "--skip-unreadable")
    assert (scores["count"], scores["skipped"]) == (3, 1)


def test_a_stray_xml_file_does_not_make_samples_an_export(line_model, tmp_path):
    data = write_lines(tmp_path / "lines", ["xox", "oxo"])
    (data / "METS.xml").write_text("<mets/>")
    (data / "page 00-1.txt").unlink()
    scores = results(evaluate, line_model, tmp_path, "--data", data, "--skip-unreadable")
    assert (scores["count"], scores["skipped"]) == (1, 1)
