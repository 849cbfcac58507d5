import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.config import parse_flags
from common.errors import UserError
from common.formats import images
from common.formats.images import read_image, write_image
from htr.formats import xml_files
from htr.formats.cropping import Source, cut_pieces
from htr.formats.rendering import bundled_fonts
from htr.formats.samples import open_samples
from htr.formats.scans import read_document
from htr.prepare import Options, prepare
from tests.mutations import capped
from tests.processes import run

from .layouts import PAGE_2019, SIZE, TEXTS, alto_file, page_file, points, write_scan

EQUIV = "<TextEquiv><Unicode>{}</Unicode></TextEquiv>"


def prepared(data, out, *flags):
    prepare(parse_flags(Options, list(map(str, ["--data", data, "--out", out, *flags]))))
    return open_samples(out, keep_line_breaks=True)


def texts(samples):
    return [sample.text for sample in samples]


@pytest.fixture
def export(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def boxes(export):
    return write_scan(export)


def save(export, content, name="scan 1.xml"):
    (export / name).parent.mkdir(exist_ok=True)
    (export / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return export / name


def page_of_2010(boxes):
    def spell_out(match):
        pairs = (pair.split(",") for pair in match[1].split())
        return "<Coords>" + "".join(f'<Point x="{x}" y="{y}"/>' for x, y in pairs) + "</Coords>"

    content = page_file(boxes, namespace=PAGE_2019.replace("2019-07-15", "2010-03-19"))
    return re.sub(r'<Coords points="(.*?)"/>', spell_out, content)


WAYS = {
    "page": page_file,
    "page 2010": page_of_2010,
    "bom and crlf": lambda boxes: "\ufeff" + page_file(boxes).replace("\n", "\r\n"),
    "decomposed": lambda boxes: page_file(boxes).replace("é", "e\u0301"),
    "latin-1": lambda boxes: page_file(boxes).replace("UTF-8", "ISO-8859-1").encode("latin-1"),
    "alto 4": alto_file,
    "alto 2 in millimetres": lambda boxes: alto_file(boxes, version=2, unit="mm10", scale=2.5),
}


@pytest.mark.parametrize("describe", WAYS.values(), ids=WAYS)
def test_every_format_gives_the_same_lines_regions_and_page(describe, export, boxes, tmp_path):
    save(export, describe(boxes), "page/scan 1.xml")
    scan = read_image(export / "scan 1.png", "L")
    lines = prepared(export, tmp_path / "lines", "--cut", "outline")
    assert texts(lines) == TEXTS
    for (image, _), (left, top, width, height) in zip(lines, boxes, strict=True):
        assert np.array_equal(read_image(image, "L"), scan[top : top + height, left : left + width])
    regions = prepared(export, tmp_path / "regions", "--unit", "regions")
    assert texts(regions) == ["\n".join(TEXTS[:2]), TEXTS[2]]
    (page,) = prepared(export, tmp_path / "pages", "--unit", "pages", "--max-height", 100)
    assert (page.text, read_image(page.image).shape) == ("\n".join(TEXTS), (100, 150, 3))


def test_a_page_with_only_region_texts_gives_a_page_but_no_lines(export, boxes, tmp_path):
    content = re.sub("<TextLine.*</TextLine>", "", page_file(boxes))
    save(export, content.replace("stale", "one\ntwo"))
    assert texts(prepared(export, tmp_path / "pages", "--unit", "pages")) == ["one\ntwo"]
    with pytest.raises(UserError, match="has no lines"):
        prepared(export, tmp_path / "lines")


def test_alto_words_are_joined_and_its_reading_order_is_followed(export, boxes):
    words = '<String CONTENT="a"/><SP/><String CONTENT="wo"/><HYP CONTENT="-"/>'
    order = '<ReadingOrder><ElementRef REF="below"/><ElementRef REF="above"/></ReadingOrder>'
    content = alto_file(boxes).replace('<String CONTENT="xoxé"/>', words)
    document = read_document(save(export, content.replace("<Layout>", order + "<Layout>")))
    assert [line.text for line in document.lines] == [TEXTS[2], "a wo-", TEXTS[1]]


def test_a_neighbour_that_reaches_into_a_lines_box_is_painted_over(export, boxes, tmp_path):
    slanted = "0,0 300,0 300,200 290,200 290,55 0,55"
    save(export, page_file(boxes).replace(points(*boxes[0]), slanted))
    pixels = read_image(prepared(export, tmp_path / "out", "--cut", "outline")[0].image, "L")
    assert pixels.shape == SIZE and pixels[:55].min() < 100
    assert (pixels[57:, :288] == 240).all()


@pytest.mark.parametrize(
    ("coords", "text", "why"),
    [
        (points(5, 5, 3, 40), "x", "covers only 3 × 40 pixels"),
        (points(900, 5, 50, 40), "x", "covers only 0 × 40 pixels"),
        ("0,0 50,50", "x", "has a line for an outline"),
        ("", "x", "has no outline"),
        ("1,2 nan,4 5,6", "x", "has no outline"),
        (points(5, 5, 50, 40), " ", "has no text"),
    ],
)
def test_a_degenerate_line_is_named_and_the_rest_is_kept(
    coords, text, why, export, boxes, tmp_path, caplog
):
    equiv = f"<TextEquiv><Unicode>{text}</Unicode></TextEquiv>"
    line = f'<TextLine id="odd"><Coords points="{coords}"/>{equiv}</TextLine>'
    save(export, page_file(boxes, extra=line))
    assert texts(prepared(export, tmp_path / "out")) == TEXTS
    assert f"line odd {why}" in caplog.text
    assert f"line odd {why}" in (tmp_path / "out/skipped.log").read_text()


LAUGHS = "".join(f'<!ENTITY a{n + 1} "{f"&a{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f'<!DOCTYPE PcGts [<!ENTITY a0 "ha">{LAUGHS}]><PcGts>&a12;</PcGts>', "entities"),
        ('<!DOCTYPE PcGts [<!ENTITY a SYSTEM "scan 1.png">]><PcGts>&a;</PcGts>', "entities"),
        ("<PcGts>" + "<a>" * 5000, "nested over 100 deep"),
        ("<PcGts><Page>", "cannot be read as XML .*line 1"),
        ("<PcGts>é</PcGts>".encode("cp1252"), "as UTF-8"),
        ('<PcGts><Page imageFilename="gone.png"/></PcGts>', "no image gone.png .*--image-root"),
        ("<PcGts/>", "has 0 pages"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_by_name_or_skipped_on_request(
    content, message, export, boxes, tmp_path
):
    save(export, page_file(boxes))
    save(export, content, "bad.xml")
    with pytest.raises(UserError, match=rf"bad\.xml .*{message}.*--skip-unreadable"):
        prepared(export, tmp_path / "out")
    assert texts(prepared(export, tmp_path / "out", "--skip-unreadable")) == TEXTS


def test_files_past_the_limits_and_a_turned_scan_are_refused(export, boxes, tmp_path, monkeypatch):
    save(export, page_file(boxes))
    for module, limit, message in [
        (images, "MAX_PIXELS", r"scan 1\.png has more than 500 pixels"),
        (xml_files, "MAX_BYTES", r"scan 1\.xml has more than 500 bytes"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
            patch.setattr(module, limit, 500)
            prepared(export, tmp_path / "out")
    Image.new("L", SIZE).save(export / "scan 1.png")
    with pytest.raises(UserError, match=r"a page of 300 × 200, and .* is 200 × 300"):
        prepared(export, tmp_path / "out")


@pytest.mark.parametrize("describe", [page_file, alto_file])
@given(data=st.data())
@capped
def test_any_mutation_gives_samples_or_our_error(describe, export, boxes, data):
    parts = re.split(r'("[^"]*")', describe(boxes))
    values = ["", "-1", "0", "1e99", "nan", "9999999", "1,2", "1,2 3", "0,0 9,9 0,9", "l0", "<"]
    for _ in range(3):
        place = data.draw(st.sampled_from(range(1, len(parts), 2)))
        parts[place] = f'"{data.draw(st.sampled_from(values))}"'
    source = Source(save(export, "".join(parts)), export / "scan 1.png", "scan")
    try:
        unit = data.draw(st.sampled_from(["lines", "regions"]))
        pieces = list(cut_pieces(source, unit, "L", [], "outline"))
    except UserError as error:
        assert "scan 1.xml" in str(error)
    else:
        assert all(piece.text and min(piece.pixels.shape) >= 8 for piece in pieces)


def test_a_restart_fills_gaps_keeps_corrections_and_refuses_other_settings(export, boxes, tmp_path):
    save(export, page_file(boxes), "page/scan 1.xml")
    save(export, alto_file(boxes), "alto/scan 1.xml")  # the same page must not count twice
    save(export, "<mets/>", "METS.xml")
    first, second, _ = prepared(export, out := tmp_path / "out")
    first.image.unlink()
    second.image.with_suffix(".txt").write_text("corrected")
    assert texts(prepared(export, out)) == [TEXTS[0], "corrected", TEXTS[2]]
    with pytest.raises(UserError, match="was prepared with"):
        prepared(export, out, "--unit", "pages")
    with pytest.raises(UserError, match="lies in --data"):
        prepared(export, export / "out")


@pytest.fixture
def iam(tmp_path):
    for form in ("a01-000u", "a01-003"):
        write_image(tmp_path / f"iam/forms/{form}.png", np.full((300, 400), 200, np.uint8))
        content = f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<!DOCTYPE form SYSTEM "form-metadata.dtd">
<form id="{form}"><machine-printed-part><machine-print-line text="print"/></machine-printed-part>
<handwritten-part>
<line id="{form}-00" text="He said &amp;quot;no&amp;quot;"><word>
<cmp x="50" y="100" width="20" height="30"/>
<cmp x="200" y="90" width="40" height="20"/></word></line>
<line id="{form}-01" text="{form}"><word><cmp x="40" y="160" width="60" height="30"/></word></line>
</handwritten-part></form>"""
        save(tmp_path / "iam", content, f"xml/{form}.xml")
    return tmp_path / "iam"


def test_an_iam_form_gives_its_paragraph_or_its_lines(iam, tmp_path):
    page, _ = prepared(iam, tmp_path / "pages", "--unit", "pages")
    assert page.text == 'He said "no"\na01-000u'
    assert read_image(page.image, "L").shape == (100 + 10, 200 + 10)
    line = prepared(iam, tmp_path / "lines")[1]
    assert (line.image.name, read_image(line.image, "L").shape) == ("a01-000u-01.png", (40, 70))


@pytest.mark.parametrize("listed", ["a01-003\n", '\ufeff# test\r\n\r\n"forms\\A01-003.PNG";\r\n'])
def test_a_split_takes_only_its_forms(listed, iam, tmp_path):
    (split := tmp_path / "split.txt").write_bytes(listed.encode())
    (page,) = prepared(iam, tmp_path / "out", "--unit", "pages", "--only", split)
    assert page.image.stem == "a01-003"
    split.write_text("a01-003\nz99-999")
    with pytest.raises(UserError, match="lacks: z99-999"):
        prepared(iam, tmp_path / "other", "--only", split)


def test_rendered_pages_show_passages_of_the_text_in_glyphs_that_the_font_has(tmp_path, caplog):
    words = [f"mot{number}é" for number in range(40)]
    (text := tmp_path / "book.txt").write_text(" 漢\n".join(words), encoding="utf-8")
    flags = ["--fonts", bundled_fonts()[1], "--line-length", 30, "--page-lines", 3, "--count", 4]
    pages = prepared(text, tmp_path / "pages", *flags, "--unit", "pages")
    assert len(set(texts(pages))) == 4 and "lacks '漢'" in caplog.text
    for image, passage in pages:
        assert " ".join(passage.split()) in " ".join(words * 2)
        assert [0 < len(line) <= 30 for line in passage.split("\n")] == [True] * 3
        inked_rows = (read_image(image, "L") < 128).any(1)
        assert not inked_rows[[0, -1]].any() and np.diff(inked_rows).sum() >= 6
    assert not any("\n" in line for line in texts(prepared(text, tmp_path / "lines", *flags)))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("漢字", [], "No font has the letters"),
        (" \n", [], "is empty"),
        ("text", ["--fonts", "book.txt"], "cannot be read as a font"),
    ],
)
def test_what_cannot_be_rendered_is_named(content, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        prepared("book.txt", "out", *flags)


@pytest.mark.slow
def test_ranks_share_the_pages_and_write_what_one_process_does(export, boxes, tmp_path):
    save(export, page_file(boxes))
    for volume in ("a", "b", "c"):  # each has a page of the same name
        shutil.copytree(export, tmp_path / "volumes" / volume)
    run("htr/prepare.py", "--data", tmp_path / "volumes", "--out", tmp_path / "two", ranks=2)
    assert texts(prepared(tmp_path / "volumes", tmp_path / "one")) == TEXTS * 3
    one, two = ({f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("one", "two"))
    assert one == two


def test_a_real_page_gives_the_same_from_its_page_and_its_alto_file(real_data, tmp_path):
    page, alto = (
        prepared(real_data / "htr/bronod_page" / kind, tmp_path / kind, "--max-height", 32)
        for kind in ("page", "alto")
    )
    assert texts(page) == texts(alto) and len(page) == 36
    assert page[0].text == "Fevrier 1742"
    assert [one.image.read_bytes() for one in page] == [one.image.read_bytes() for one in alto]


@pytest.mark.parametrize("ending", [".txt", ".gt.txt"])
def test_a_correction_follows_its_line(ending, export, boxes, tmp_path, caplog):
    def expect(*wanted):
        assert texts(prepared(volumes, out)) == list(wanted)

    volumes, out = tmp_path / "volumes", tmp_path / "out"
    save(export, page_file(boxes))
    second = shutil.copytree(export, volumes / "vol2")
    prepared(volumes, out)[1].image.with_suffix(ending).write_text("corrected\n")

    new = f'<TextLine><Coords points="{points(5, 5, 50, 40)}"/>{EQUIV.format("new")}</TextLine>'
    save(second, page_file(boxes, extra=new))
    its_texts = [TEXTS[0], "new", "corrected", TEXTS[2]]
    expect(*its_texts)
    shutil.copytree(export, volumes / "vol1")  # it takes the other's name
    expect(*TEXTS, *its_texts)
    wider = [boxes[0], (*boxes[1][:2], 150, 40), boxes[2]]
    save(second, page_file(wider, extra=new))
    expect(*TEXTS, *its_texts)
    second.rename(away := tmp_path / "away")
    expect(*TEXTS)
    assert "their lines are gone" in caplog.text
    assert "corrected" in (out / "corrections.json").read_text()
    away.rename(volumes / "vol3")
    expect(*TEXTS, *its_texts)
    assert not (out / "corrections.json").exists()


def test_a_changed_text_is_rendered_again_and_a_lower_count_removes_the_rest(tmp_path):
    (book := tmp_path / "book.txt").write_text("one " * 20)
    prepared(book, tmp_path / "out", "--count", 3)
    book.write_text("two " * 20)
    samples = prepared(book, tmp_path / "out", "--count", 2)
    assert [set(text.split()) for text in texts(samples)] == [{"two"}] * 2


def test_a_header_may_put_a_lists_paths_in_any_column(lines, tmp_path):
    (listed := tmp_path / "list.csv").write_text("writer,image\n7,page 00-1.png\n")
    assert [sample.image for sample in open_samples(listed, lines)] == [lines / "page 00-1.png"]
