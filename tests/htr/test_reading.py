"""evaluate.py and predict.py."""

import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from benchmarks.htr_plain import PlainNet
from common.config import config_from_recipe, parse_flags
from common.errors import UserError
from common.formats.images import read_image, write_image
from htr import evaluate, predict
from htr.formats.scans import read_document
from htr.formats.xml_files import name_of
from htr.inference.plots import draw_origins, trace_characters
from htr.options import Config
from htr.pages.canvas import resize
from tests.processes import run

from .conftest import draw_line, write_lines
from .layouts import TEXTS, alto_file, page_file, points, write_scan


def results(script, checkpoint, tmp_path, *flags):
    out = tmp_path / "results.json"
    arguments = ["--checkpoint", checkpoint, "--json", out, "--device", "cpu", *flags]
    main = getattr(script, script.__name__.rpartition(".")[2])
    main(parse_flags(script.Options, list(map(str, arguments))))
    return json.loads(out.read_text())


def test_scores_count_every_line_once_whatever_the_batch(line_model, lines, tmp_path):
    scores = results(evaluate, line_model, tmp_path, "--data", lines)
    pages = {f"cer_of_page:page {number:02d}" for number in range(40)}
    assert set(scores) == {"cer", "wer", "ned", "exact", "bleu", "loss", "count", *pages}
    assert scores["count"] == 120 and scores["cer"] < 0.05
    again = results(evaluate, line_model, tmp_path, "--data", lines, "--batch-size", 7)
    assert again == pytest.approx(scores, rel=1e-4)


@pytest.mark.slow
def test_ranks_share_an_evaluation(line_model, lines, tmp_path):
    flags = ["--checkpoint", line_model, "--data", lines, "--json", tmp_path / "three.json"]
    run("htr/evaluate.py", *flags, ranks=3)
    alone = results(evaluate, line_model, tmp_path, "--data", lines)
    assert json.loads((tmp_path / "three.json").read_text()) == pytest.approx(alone, rel=1e-4)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_each_image_and_escapes_its_text(line_model, tmp_path, caplog):
    data, markup = write_lines(tmp_path / "<b>set", ["xox<", "oxox"]), "<script>&amp;</script>"
    (data / "page 00-1.txt").write_text(markup)
    outputs = ["--report", tmp_path / "report.html", "--plots", tmp_path]
    scores = results(evaluate, line_model, tmp_path, "--data", data, *outputs)
    assert (scores["count"], scores["exact"]) == (2, 0.5)
    assert "'&' (U+0026, 1×)" in caplog.text
    page = Page((tmp_path / "report.html").read_text())
    assert page.tags.count("img") == 2 and not {"script", "b"} & set(page.tags)
    assert page.text.index(markup) < page.text.index("xox<")
    assert read_image(tmp_path / "<b>set_errors.png").std() > 0


def test_an_unreadable_image_stops_the_scripts_unless_it_may_be_skipped(line_model, tmp_path):
    data = write_lines(tmp_path / "data", ["xoxo", "éxo", "o<x"])
    (data / "page 00-0.png").write_bytes(b"not an image")
    for script, flags in [(evaluate, ["--data", data]), (predict, [data])]:
        with pytest.raises(UserError, match=r"page 00-0\.png .*--skip-unreadable"):
            results(script, line_model, tmp_path, *flags)
    scores = results(evaluate, line_model, tmp_path, "--data", data, "--skip-unreadable")
    assert (scores["count"], scores["skipped"], scores["cer"]) == (2, 1, 0)
    records = results(predict, line_model, tmp_path, data, "--skip-unreadable")
    assert [(one["file"][-8:], one["text"]) for one in records] == [
        ("00-1.png", "éxo"),
        ("00-2.png", "o<x"),
    ]


def test_lines_of_any_height_are_read_into_text_files(line_model, tmp_path):
    line = draw_line("xoé<x")
    for name, zoom in [("a/small.png", 0.6), ("b/large.TIF", 5)]:
        zoomed = resize(line, round(zoom * line.shape[0]), round(zoom * line.shape[1]))
        write_image(tmp_path / "in" / name, zoomed)
    records = results(predict, line_model, tmp_path, tmp_path / "in", "--out", tmp_path / "out")
    assert all(0.8 < record["confidence"] <= 1 for record in records)
    for name in ("a/small.txt", "b/large.txt"):
        assert (tmp_path / "out" / name).read_text(encoding="utf-8") == "xoé<x\n"


def test_page_xml_holds_the_text_and_the_images_size(line_model, page_model, pages, tmp_path):
    image, flags = pages / "page0000.png", ["--format", "page", "--out", tmp_path]
    for model, lines in [(page_model, 0), (line_model, 1)]:
        (record,) = results(predict, model, tmp_path, image, *flags)
        document = read_document(tmp_path / "page0000.xml")
        assert (document.image_name, document.size) == (image.name, (96, 72))
        assert [region.text for region in document.regions] == [record["text"]]
        assert [line.text for line in document.lines] == [record["text"]] * lines


@pytest.mark.parametrize("describe", [page_file, alto_file])
def test_a_line_model_fills_in_a_layout_file(describe, line_model, tmp_path):
    boxes = write_scan(tmp_path)
    (source := tmp_path / "scan.xml").write_text(describe(boxes, ["", "old", ""]), "utf-8")
    records = results(predict, line_model, tmp_path, source, "--out", tmp_path / "out")
    assert [(one["line"], one["text"]) for one in records] == [
        (f"l{number}", text) for number, text in enumerate(TEXTS)
    ]
    before, after = read_document(source), read_document(tmp_path / "out/scan.xml")
    assert [line.text for line in after.lines] == TEXTS
    assert np.array_equal(*([line.outline for line in each.lines] for each in (before, after)))
    assert "ns0:" not in after.path.read_text("utf-8")
    if describe is page_file:
        assert after.regions[0].text == "\n".join(TEXTS[:2])
        assert list(map(name_of, after.lines[0].element)) == [
            "Coords",
            "Word",
            "TextEquiv",
            "TextStyle",
        ]
    results(predict, line_model, tmp_path, source, "--out", tmp_path / "out", "--format", "text")
    assert (tmp_path / "out/scan.txt").read_text("utf-8").split() == TEXTS


def test_a_degenerate_line_is_named_and_left_unfilled(line_model, tmp_path, caplog):
    odd = f'<TextLine id="odd"><Coords points="{points(5, 5, 2, 30)}"/></TextLine>'
    (tmp_path / "scan.xml").write_text(page_file(write_scan(tmp_path), extra=odd), "utf-8")
    records = results(predict, line_model, tmp_path, tmp_path / "scan.xml")
    assert [record["text"] for record in records] == TEXTS
    assert "line odd covers only 2 × 30 pixels" in caplog.text


def test_predicting_never_replaces_an_input_or_one_result_with_another(
    line_model, page_model, tmp_path
):
    data = write_lines(tmp_path / "data", ["xo"])
    (data / "scan.xml").write_text(page_file(write_scan(data)), "utf-8")
    for named in (data / "page 00-0.png", data / "scan.xml"):
        with pytest.raises(UserError, match=r"would replace|did not write"):
            results(predict, line_model, tmp_path, named, "--out", data)
    with pytest.raises(UserError, match="needs a line model"):
        results(predict, page_model, tmp_path, data / "scan.xml")
    (data / "scan.xml").unlink()  # or the folder would stand for it
    shutil.copy(data / "page 00-0.png", data / "page 00-0.jpg")
    with pytest.raises(UserError, match="under one name"):
        results(predict, line_model, tmp_path, data, "--out", tmp_path / "out")


def test_each_character_is_traced_to_its_own_ink(line_model, tmp_path):
    reader = predict.load_predictor(line_model, "cpu").transcribe.reader
    fitted = reader.canvas.fit(line := draw_line("xoéxo"))
    origins = trace_characters(reader, fitted)
    assert "".join(origin.character for origin in origins) == "xoéxo"
    ink = np.flatnonzero((fitted < 128).any((0, 2)))
    pitch = np.ptp(ink) / 5
    centres = ink[0] + pitch * (np.arange(5) + 0.5)
    assert np.abs([origin.x for origin in origins] - centres).max() < 0.75 * pitch

    write_image(tmp_path / "line.png", line)
    results(predict, line_model, tmp_path, tmp_path / "line.png", "--plots", tmp_path / "plots")
    assert read_image(tmp_path / "plots/line_origins.png").std() > 0


def test_a_reading_without_characters_still_gets_its_picture(line_model, tmp_path):
    reader = predict.load_predictor(line_model, "cpu").transcribe.reader
    reader.model.output.shift.data[0] = 100  # the blank wins everywhere
    fitted = reader.canvas.fit(draw_line("xo"))
    assert trace_characters(reader, fitted) == []
    draw_origins(fitted, [], tmp_path / "empty.png")
    assert read_image(tmp_path / "empty.png").std() > 0


def test_the_authors_weights_read_once_they_are_given_an_alphabet(lines, line_recipe, tmp_path):
    theirs = PlainNet(config_from_recipe(Config, line_recipe).layout, classes=5).state_dict()
    torch.save({"state_dict_ema": theirs}, weights := tmp_path / "theirs.pth")
    flags = [lines / "page 00-0.png", "--cfg", line_recipe]
    with pytest.raises(UserError, match="Pass --alphabet"):
        results(predict, weights, tmp_path, *flags)
    (tmp_path / "list.txt").write_text("".join(f"{image}\n" for image in lines.glob("*.png")))
    (tmp_path / "digits.txt").write_text("1234")
    letters, digits = (
        results(predict, weights, tmp_path, *flags, "--alphabet", tmp_path / name)[0]["text"]
        for name in ("list.txt", "digits.txt")
    )
    assert letters and letters.translate(str.maketrans("<oxé", "1234")) == digits
