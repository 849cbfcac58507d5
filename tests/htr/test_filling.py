"""Results that go back into people's tools."""

import json
import re

import numpy as np
import pytest
import xmlschema

from common.formats.images import write_image
from htr import predict
from htr.export import Options, export
from htr.formats.scans import read_document
from htr.formats.xml_files import descendants
from tests.processes import ROOT

from . import cases
from .conftest import draw_line, train_here, write_lines
from .layouts import TEXTS, page_file, write_scan
from .test_reading import results


@pytest.fixture(scope="module")
def validate(real_data):
    names = {"page": "pagecontent.xsd", "alto": "alto-4-3.xsd"}
    folder = real_data / "htr/schemas"
    schemas = {k: xmlschema.XMLSchema(folder / name, allow="local") for k, name in names.items()}
    return lambda path: schemas[read_document(path).kind].validate(str(path))


@pytest.fixture(scope="module")
def word_model(line_model, line_recipe, tmp_path_factory):
    """The line model, after it has learnt the space."""
    out, rng = tmp_path_factory.mktemp("word_model"), np.random.default_rng(0)
    words = ["".join(rng.choice(list("xoé<"), rng.integers(2, 4))) for _ in range(200)]
    data = write_lines(
        out / "data", [" ".join(pair) for pair in zip(words[::2], words[1::2], strict=True)]
    )
    train_here(
        "--cfg", line_recipe, "--data", data, "--init", line_model, "--steps", 100, "--out", out
    )
    return out / "checkpoints/last.pt"


@pytest.mark.parametrize("upwards", [False, True])
@pytest.mark.parametrize("kind", ["page", "alto"])
@pytest.mark.slow
def test_word_boxes_lie_on_their_words(word_model, tmp_path, kind, upwards):
    line, sheet = draw_line("xoé o<x éx"), np.full((400, 400), 240, np.uint8)
    height, width = line.shape
    sheet[100 : 100 + height, 150 : 150 + width] = line
    ink = 150 + np.flatnonzero((line < 128).any(0))
    gaps = np.sort(np.diff(ink).argsort()[-2:])
    spans = np.stack([ink[[0, *gaps + 1]], ink[[*gaps, -1]]], 1)
    points = np.array(
        [(150, 100), (150 + width, 100), (150 + width, 100 + height), (150, 100 + height)]
    )
    baseline = np.array([(150, 94 + height), (150 + width, 94 + height)])
    if upwards:
        sheet, points, baseline = (
            np.rot90(sheet),
            *(p[:, ::-1] * (1, -1) + (0, 399) for p in (points, baseline)),
        )
    write_image(tmp_path / "in/p.png", sheet.repeat(2, 0).repeat(2, 1))
    outline, course = (" ".join(f"{2 * x},{2 * y}" for x, y in p) for p in (points, baseline))
    if kind == "page":
        geometry = f'<Coords points="{outline}"/><Baseline points="{course}"/>'
        cases.page(tmp_path / "in/p.xml", cases.region("r", cases.line("l", geometry, "")))
    else:
        shape = f'<Shape><Polygon POINTS="{outline}"/></Shape><String CONTENT=""/>'
        cases.alto(
            tmp_path / "in/p.xml",
            f'<TextBlock ID="b"><TextLine BASELINE="{course}">{shape}</TextLine></TextBlock>',
        )

    (record,) = results(predict, word_model, tmp_path, tmp_path / "in", "--out", tmp_path / "out")
    assert [word["text"] for word in record["words"]] == ["xoé", "o<x", "éx"]
    (filled,) = read_document(tmp_path / "out/p.xml").lines
    stored = descendants(filled.element, "Coords", "Polygon")[1:]
    assert filled.text == "xoé o<x éx"
    for word, element, span in zip(record["words"], stored, spans, strict=True):
        corners = np.array(word["outline"])
        assert re.findall(r"\d+", "".join(element.attrib.values())) == list(
            map(str, corners.ravel())
        )
        along = 399 - corners[:, 1] / 2 if upwards else corners[:, 0] / 2
        np.testing.assert_allclose([along.min(), along.max()], span, atol=14)  # a letter's width


@pytest.mark.slow
def test_filled_and_new_files_are_valid_and_name_the_model(
    word_model, page_model, real_data, validate, tmp_path
):
    out, line = tmp_path / "out", write_lines(tmp_path, ["xo éx"]) / "page 00-0.png"
    results(predict, word_model, tmp_path, real_data / "htr/bronod_page", "--out", out)
    results(predict, word_model, tmp_path, line, "--out", out / "a", "--format", "alto")
    results(predict, word_model, tmp_path, line, "--out", out / "b", "--format", "page")
    results(predict, page_model, tmp_path, line, "--out", out / "c", "--format", "page")
    files = list(out.rglob("*.xml"))
    assert len(files) == 5
    for file in files:
        validate(file)
        assert "checkpoints/last.pt with vision-recipes" in file.read_text("utf-8")


def test_tags_into_the_old_text_go_and_an_option_keeps_peoples_lines(line_model, tmp_path):
    cases.tagged_text(tmp_path / "in")
    flags = [tmp_path / "in/p.xml", "--out", tmp_path / "out"]
    results(predict, line_model, tmp_path, *flags)
    first, _ = read_document(tmp_path / "out/p.xml").lines
    assert first.text != cases.APPLE and first.element.get("custom") == "readingOrder {index:0;}"
    assert "2 of 2 lines: read by the model" in (tmp_path / "out/p.xml").read_text("utf-8")

    (record,) = results(predict, line_model, tmp_path, *flags, "--only-empty")
    first, second = read_document(tmp_path / "out/p.xml").lines
    assert (first.text, second.text, record["line"]) == (cases.APPLE, record["text"], "l2")
    assert "offset:15" in first.element.get("custom")


def test_an_export_folder_stands_for_its_xml(line_model, page_model, tmp_path, caplog):
    boxes = write_scan(folder := tmp_path / "export")
    (folder / "page").mkdir()
    (folder / "page/scan 1.xml").write_text(page_file(boxes), "utf-8")
    (folder / "METS.xml").write_text("<mets/>")
    write_image(folder / "cover.png", np.full((600, 400), 255, np.uint8))
    assert [one["text"] for one in results(predict, line_model, tmp_path, folder)] == ["", *TEXTS]
    never = ["--find-lines", "never"]
    assert [one["text"] for one in results(predict, line_model, tmp_path, folder, *never)] == TEXTS
    assert re.search(r"no PAGE or ALTO file.*cover\.png", caplog.text)
    assert len(results(predict, page_model, tmp_path, folder)) == 2
    results(predict, line_model, tmp_path, folder / "cover.png", *never)
    assert "look like pages" in caplog.text


@pytest.mark.slow
def test_the_docs_example_reads_a_line_with_onnx(line_model, tmp_path, monkeypatch, capsys):
    export(Options(checkpoint=line_model, out=tmp_path / "htr.onnx"))
    write_image(tmp_path / "line.png", draw_line("xoé<x"))
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[-1]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example, names)
    assert capsys.readouterr().out.splitlines()[-1] == "xoé<x"
    assert "only to the next multiple" in json.dumps(names["how"])


@pytest.mark.parametrize(
    "before",
    [
        '<Labels><Label value="letter"/></Labels>',
        '<UserDefined><UserAttribute name="hand" value="A"/></UserDefined>',
    ],
)
def test_a_region_with_labels_stays_valid(before, validate, tmp_path):
    cases.scan(tmp_path / "in/p.png", *cases.TWO_LINES)
    text = "<TextEquiv><Unicode>old</Unicode></TextEquiv>"
    cases.page(xml := tmp_path / "in/p.xml", cases.region("r", before, cases.FIRST, text))
    validate(xml)
    results(predict, "french", tmp_path, xml, "--out", tmp_path / "out")
    validate(tmp_path / "out/p.xml")


def test_a_reading_order_of_words_stays_valid_and_in_its_order(validate, tmp_path):
    cases.scan(tmp_path / "in/p.png", *cases.TWO_LINES)
    lines = (cases.alto_line(f"l{y}", y, "old").replace("CON", f'ID="s{y}" CON') for y in (150, 50))
    references = '<ElementRef ID="a" REF="s50"/><ElementRef ID="b" REF="s150"/>'
    order = f'<ReadingOrder><OrderedGroup ID="g">{references}</OrderedGroup></ReadingOrder>'
    cases.alto(xml := tmp_path / "in/p.xml", "".join(lines), order)
    validate(xml)
    results(predict, "french", tmp_path, xml, "--out", tmp_path / "out")
    validate(filled := tmp_path / "out/p.xml")
    assert [line.id for line in read_document(filled).lines] == ["l50", "l150"]
