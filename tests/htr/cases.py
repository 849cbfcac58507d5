"""Small invented inputs, in forms that real archives have. Each function writes one."""

# ruff: noqa: E501
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont

APPLE, PEARS = "one apple in a basket", "two pears on the table"
NOTE = "a note up the margin of the page"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def scan(path, *lines):
    """Each line is (x, y, text), or (x, y, text, degrees)."""
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 28)
    sheet = Image.new("L", (800, 800), 245)
    for x, y, text, *degrees in lines:
        strip = Image.new("L", (int(font.getlength(text)) + 10, 40), 245)
        ImageDraw.Draw(strip).text((5, 2), text, 0, font)
        sheet.paste(strip.rotate(sum(degrees), expand=True, fillcolor=245), (x, y))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def box(x, y, width=340, height=40):
    return f'<Coords points="{x},{y} {x + width},{y} {x + width},{y + height} {x},{y + height}"/>'


def line(name, geometry, text, more=""):
    return f'<TextLine id="{name}"{more}>{geometry}<TextEquiv><Unicode>{text}</Unicode></TextEquiv></TextLine>\n'


def region(name, *lines, more=""):
    return f'<TextRegion id="{name}"{more}>{box(0, 0, 799, 799)}\n{"".join(lines)}</TextRegion>\n'


def page(path, body, image="p.png"):
    dates = "<Created>2026-01-01T00:00:00</Created><LastChange>2026-01-01T00:00:00</LastChange>"
    put(
        path,
        '<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15">'
        f"<Metadata><Creator>an editor</Creator>{dates}</Metadata>\n"
        f'<Page imageFilename="{image}" imageWidth="800" imageHeight="800">\n{body}</Page></PcGts>\n',
    )


def alto_line(name, y, *words, scale=1):
    place = f'HPOS="{100 * scale:g}" VPOS="{y * scale:g}" WIDTH="{340 * scale:g}" HEIGHT="{40 * scale:g}"'
    strings = "".join("<SP/>" if word == " " else f'<String CONTENT="{word}"/>' for word in words)
    return f'<TextBlock ID="block_{name}"><TextLine ID="{name}" {place}>{strings}</TextLine></TextBlock>\n'


def alto(path, body, order="", unit="pixel", scale=1):
    put(
        path,
        f'<alto xmlns="http://www.loc.gov/standards/alto/ns-v4#"><Description><MeasurementUnit>{unit}</MeasurementUnit>'
        f"<sourceImageInformation><fileName>p.png</fileName></sourceImageInformation></Description>{order}\n"
        f'<Layout><Page ID="p" PHYSICAL_IMG_NR="1" WIDTH="{800 * scale:g}" HEIGHT="{800 * scale:g}"><PrintSpace>\n{body}</PrintSpace></Page></Layout></alto>\n',
    )


TWO_LINES = (100, 50, APPLE), (100, 150, PEARS)
FIRST, SECOND = line("l1", box(100, 50), APPLE), line("l2", box(100, 150), PEARS)


def iam_lines(out):
    rows = "#--- lines.txt ---#\n# format: id result grey parts x y w h text\n"
    for n, text in enumerate(["The|cat|sat|down", "on|a|warm|stone|."]):
        scan(out / f"lines/z01/z01-000/z01-000-0{n}.png", (0, 0, text))
        rows += f"z01-000-0{n} ok 150 12 40 {50 + 60 * n} 300 40 {text}\n"
    put(out / "ascii/lines.txt", rows)
    put(out / "trainset.txt", "z01-000-00\n")


def turned_lines(out):
    scan(out / "p.png", *TWO_LINES, (20, 200, NOTE, 90), (300, 600, PEARS, 180))
    margin = line("l3", box(20, 200, 40, 480) + '<Baseline points="50,680 50,200"/>', NOTE)
    upside_down = line("l4", box(300, 600) + '<Baseline points="640,610 300,610"/>', PEARS)
    page(out / "p.xml", region("r", FIRST, SECOND, margin, upside_down))


def baselines_only(out):
    scan(out / "p.png", *TWO_LINES)
    first = line("l1", '<Coords points=""/><Baseline points="100,80 440,80"/>', APPLE)
    page(
        out / "p.xml", region("r", first, line("l2", '<Baseline points="100,180 440,180"/>', PEARS))
    )


def half_transcribed(out):
    scan(out / "p.png", *TWO_LINES)
    page(out / "p.xml", region("r", FIRST, line("l2", box(100, 150), "")))


def alto_spaces(out):
    scan(out / "p.png", (100, 50, "apples, pears."))
    alto(out / "p.xml", alto_line("l1", 50, "apples", ",", " ", "pears", "."))


def alto_line_order(out):
    scan(out / "p.png", *TWO_LINES)
    order = '<ReadingOrder><OrderedGroup ID="g"><ElementRef ID="a" REF="l1"/><ElementRef ID="b" REF="l2"/></OrderedGroup></ReadingOrder>'
    alto(out / "p.xml", alto_line("l2", 150, PEARS) + alto_line("l1", 50, APPLE), order)


def table(out):
    cells = {(0, 0): "wheat", (1, 0): "barley", (0, 1): "1801", (1, 1): "1802"}
    scan(out / "p.png", *((100 + 300 * c, 50 + 100 * r, text) for (r, c), text in cells.items()))
    body = "".join(
        f'<TableCell id="c{r}{c}" row="{r}" col="{c}">{(place := box(100 + 300 * c, 50 + 100 * r, 200))}{line(f"l{r}{c}", place, text)}</TableCell>'
        for (r, c), text in cells.items()
    )
    page(out / "p.xml", f'<TableRegion id="t">{box(90, 40, 620, 220)}{body}</TableRegion>')


def scan_in_folder(out):
    scan(out / "0001.png", (100, 50, "some other page"))
    scan(out / "vol2/0001.png", (100, 50, PEARS))
    page(out / "vol2_0001.xml", region("r", line("l1", box(100, 50), PEARS)), "vol2/0001.png")


def jpeg2000(out):
    scan(out / "p.jp2", *TWO_LINES)
    page(out / "p.xml", region("r", FIRST, SECOND), "p.jp2")


def tagged_text(out):
    scan(out / "p.png", *TWO_LINES)
    tagged = line(
        "l1", box(100, 50), APPLE, ' custom="readingOrder {index:0;} place {offset:15; length:6;}"'
    )
    page(out / "p.xml", region("r", tagged, line("l2", box(100, 150), "")))


def thin_outlines(out):
    texts = [APPLE, PEARS, APPLE, PEARS]
    scan(out / "p.png", *((100, 50 + 60 * n, text) for n, text in enumerate(texts)))
    outlines = [box(100, 50), box(100, 135, height=11), box(100, 170), box(100, 230)]
    baselines = [f'<Baseline points="100,{y} 440,{y}"/>' for y in range(78, 300, 60)]
    lines = [line(f"l{n}", outlines[n] + baselines[n], texts[n]) for n in range(4)]
    page(out / "p.xml", region("r", *lines))


def ocr4all_predictions(out):
    def versions(name, y, *indexed):
        texts = (f'<TextEquiv index="{n}"><Unicode>{t}</Unicode></TextEquiv>' for n, t in indexed)
        return f'<TextLine id="{name}">{box(100, y)}{"".join(texts)}</TextLine>'

    scan(out / "p.png", (100, 50, "salt"), (100, 150, "honey"))
    lines = versions("l1", 50, (1, "sa1t"), (0, "salt")), versions("l2", 150, (1, "h0nev"))
    page(out / "p.xml", region("r", *lines))


def custom_region_order(out):
    scan(out / "p.png", *TWO_LINES)
    second = region("b", SECOND, more=' custom="readingOrder {index:1;}"')
    page(out / "p.xml", second + region("a", FIRST, more=' custom="readingOrder {index:0;}"'))
