"""From a scan or a document to its text, with the shipped reader and finder."""

import json

import numpy as np
import pytest
from PIL import Image

from common.checkpoint import read_torch_file
from common.errors import UserError
from common.formats.images import read_image, write_image
from htr import evaluate, predict
from htr.formats.scans import read_document
from htr.metrics import error_rate
from tests.processes import ROOT

from . import cases
from .conftest import train_here
from .test_filling import validate  # noqa: F401
from .test_reading import results

LEFT = ["la maison de mon oncle", "est au bord de la mer", "et nous avons un jardin"]
RIGHT = ["mon cher ami je vous", "donne de mes nouvelles", "avant de partir demain"]


def write_page(path, left=LEFT, right=RIGHT):
    places = [(x, text, n) for x, own in ((20, left), (440, right)) for n, text in enumerate(own)]
    cases.scan(path, *((x, 200 + 50 * n, text) for x, text, n in places))
    return path


@pytest.fixture
def scan(tmp_path):
    return write_page(tmp_path / "in/p.png")


def reads_as(text, lines):
    """Print is foreign to the reader, but its lines are far from each other."""
    pairs = zip(lines, text.splitlines(), strict=True)
    return all(error_rate(truth, reading) < 0.45 for truth, reading in pairs)


@pytest.mark.parametrize("kind", ["alto", "page"])
def test_a_bare_scan_becomes_xml_that_reads_the_same(scan, tmp_path, kind):
    flags = ["--out", tmp_path / "out", "--format", kind, "--plots", tmp_path / "plots"]
    (row,) = results(predict, "french", tmp_path, scan, *flags)
    assert set(row) == {"file", "text", "confidence", "words", "lines", "turned", "negative"}
    assert reads_as(row["text"], LEFT + RIGHT)
    assert (tmp_path / "plots/p_lines.png").is_file()
    for n, line in enumerate(row["lines"]):
        feet = 227 + 50 * (n % 3)  # the last row of the letters' ink
        assert np.array(line["baseline"])[:, 1] == pytest.approx(feet, abs=6)
        assert line["words"][0]["outline"][0][0] == pytest.approx((25, 445)[n // 3], abs=20)

    document = read_document(xml := tmp_path / "out/p.xml")
    assert [len(region.lines) for region in document.regions] == [3, 3]
    assert [line.text for line in document.lines] == row["text"].splitlines()
    again = results(predict, "french", tmp_path, xml, "--image-root", scan.parent)
    assert reads_as("\n".join(line["text"] for line in again), LEFT + RIGHT)


@pytest.mark.parametrize("kind", ["alto", "page"])
def test_the_xml_is_valid_and_a_blank_page_is_named(scan, tmp_path, kind, validate, caplog):  # noqa: F811
    cases.scan(scan.with_name("blank.png"))
    flags = ["--out", tmp_path / "out", "--format", kind]
    blank, _ = results(predict, "french", tmp_path, scan.parent, *flags)
    assert blank["text"] == "" and "No writing was found on" in caplog.text
    validate(tmp_path / "out/blank.xml")
    validate(tmp_path / "out/p.xml")


def test_one_line_is_read_as_it_is_and_a_few_as_a_page(scan, tmp_path, caplog):
    pixels = read_image(scan, "L")[:, :400]
    write_image(line := tmp_path / "line.png", pixels[195:245, :220].repeat(3, 0).repeat(3, 1))
    write_image(few := tmp_path / "few.png", pixels[180:360])
    found = results(predict, "french", tmp_path, line, few)
    assert found[0] == results(predict, "french", tmp_path, line, "--find-lines", "never")[0]
    assert reads_as(found[1]["text"], LEFT)
    (whole,) = results(predict, "french", tmp_path, scan, "--find-lines", "never")
    assert "lines" not in whole and "look like pages" in caplog.text


def test_always_ignores_the_xml_and_auto_reads_the_pages_that_have_none(scan, tmp_path):
    cases.page(scan.with_suffix(".xml"), cases.region("r", cases.line("l", cases.box(20, 200), "")))
    write_page(scan.with_name("q.png"), right=[])
    bare, marked = results(predict, "french", tmp_path, scan.parent)
    assert reads_as(bare["text"], LEFT) and marked["line"] == "l"
    rows = results(predict, "french", tmp_path, scan.with_suffix(".xml"), "--find-lines", "always")
    assert reads_as("\n".join(row["text"] for row in rows), LEFT + RIGHT)


def test_bare_scans_are_scored_as_predict_reads_them(scan, tmp_path):
    (row,) = results(predict, "french", tmp_path, scan)
    expected = error_rate(" ".join(LEFT + RIGHT), row["text"].replace("\n", " "))
    lines = (cases.line(f"l{n}", "", text) for n, text in enumerate(LEFT + RIGHT))
    cases.page(scan.with_suffix(".xml"), cases.region("r", *lines))
    scores = results(evaluate, "french", tmp_path, "--data", scan.parent, "--find-lines", "always")
    assert (scores["count"], scores["cer"]) == (1, pytest.approx(expected))
    scan.with_suffix(".txt").write_text("\n".join(LEFT + RIGHT))
    assert results(evaluate, "french", tmp_path, "--data", scan.parent) == scores


@pytest.mark.parametrize("ending", ["tif", "PDF"])
def test_each_page_of_a_document_gets_a_result(tmp_path, ending):
    first, second = (
        Image.open(write_page(tmp_path / "a.png", t, [])).copy() for t in (LEFT, RIGHT)
    )
    first.save(book := tmp_path / f"my book.{ending}", save_all=True, append_images=[second])
    rows = results(predict, "french", tmp_path, book, "--out", tmp_path / "out", "--format", "alto")
    assert [row["page"] for row in rows] == [1, 2]
    assert reads_as(rows[0]["text"], LEFT) and reads_as(rows[1]["text"], RIGHT)
    document = read_document(tmp_path / "out/my book-002.xml")
    assert Image.open(tmp_path / "out" / document.image_name).size == document.size
    whole = predict.load_predictor("french")(book)
    assert whole["text"] == "\n\n".join(row["text"] for row in rows) and len(whole["pages"]) == 2


def test_elsewhere_a_tiff_s_further_pages_are_named_but_not_its_preview(tmp_path, caplog):
    page, preview = Image.new("L", (40, 40)), Image.new("L", (10, 10))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    page.save(tmp_path / "one.tif", save_all=True, append_images=[preview])
    page.save(tmp_path / "two.tif", save_all=True, append_images=[page])
    assert read_image(tmp_path / "one.tif", "L").shape == (40, 40) and not caplog.text
    with pytest.raises(UserError, match=r"two\.tif has 2 pages"):
        read_image(tmp_path / "two.tif")


def test_wrong_input_is_refused(scan, page_model, tmp_path):
    (broken := tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    for checkpoint, flags, message in [
        ("french", [broken], r"broken\.pdf cannot be read as a PDF"),
        ("french", [scan, "--finder", "french"], "task htr, not of htr_finder"),
        ("french", [scan, "--find-lines", "always", "--only-empty"], "Keep one"),
        (page_model, [scan, "--find-lines", "always"], "reads whole pages"),
    ]:
        with pytest.raises(UserError, match=message):
            results(predict, checkpoint, tmp_path, *flags)


def test_the_shipped_files_are_small_and_name_no_folder(lines, tmp_path, monkeypatch):
    files = list((ROOT / "htr/trained").glob("*.safetensors"))
    assert len(files) == 3 and max(file.stat().st_size for file in files) <= 12e6
    assert not any("/" in json.dumps(read_torch_file(file)["config"]) for file in files)
    monkeypatch.chdir(tmp_path)  # the run's folder must not hide the name
    flags = ["--cfg", "finetune", "--init", "french", "--data", lines, "--out", "french"]
    train_here(*flags, "--max-steps", 0)
    tuned = read_torch_file(tmp_path / "french/checkpoints/last.pt")
    shipped = predict.load_predictor("french").transcribe.reader
    assert tuned["alphabet"] == shipped.alphabet.characters
    assert tuned["model"]["output.weight"].equal(shipped.model.output.weight)


def test_a_run_that_began_from_french_continues_though_its_recipe_now_names_latin(lines, tmp_path):
    flags = ["--cfg", "finetune_pages", "--data", lines, "--out", tmp_path]
    train_here(*flags, "--init", "french", "--max-steps", 1)
    train_here(*flags, "--max-steps", 2)
    last = read_torch_file(tmp_path / "checkpoints/last.pt")
    assert (last["step"], last["config"]["init"]) == (2, "french")


@pytest.fixture
def marked_cer(real_data, tmp_path):
    return results(evaluate, "french", tmp_path, "--data", real_data / "htr/cremma_pages")["cer"]


@pytest.mark.slow
def test_marked_lines_of_unseen_writers(marked_cer):
    assert marked_cer <= 0.25


@pytest.mark.slow
@pytest.mark.xfail(
    raises=AssertionError, strict=True, reason="the target is missed: these pages lose 0.07"
)
def test_their_bare_scans_lose_little(real_data, marked_cer, tmp_path):
    flags = ["--data", real_data / "htr/cremma_pages", "--find-lines", "always"]
    assert results(evaluate, "french", tmp_path, *flags)["cer"] <= marked_cer + 0.05
