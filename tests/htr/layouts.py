"""One small scan, described in PAGE and in ALTO."""

from xml.sax.saxutils import escape, quoteattr

import numpy as np

from common.formats.images import write_image

from .conftest import draw_line

TEXTS = ["xoxé", "o<xo", "éxo<x"]
SIZE = (200, 300)
PAGE_2019 = "http://schema.primaresearch.org/PAGE/gts/pagecontent/2019-07-15"


def write_scan(folder):
    """The image, and each line's left, top, width and height."""
    pixels, boxes = np.full(SIZE, 240, np.uint8), []
    for number, text in enumerate(TEXTS):
        line = draw_line(text, number)
        (height, width), left, top = line.shape, 20 + 30 * number, 10 + 60 * number
        pixels[top : top + height, left : left + width] = line
        boxes.append((left, top, width, height))
    write_image(folder / "scan 1.png", pixels)
    return boxes


def points(left, top, width, height):
    return f"{left},{top} {left + width},{top} {left + width},{top + height} {left},{top + height}"


def page_file(boxes, texts=TEXTS, extra="", namespace=PAGE_2019):
    """The file has the last region first, and a reading order that says so."""
    lines = [
        f'<TextLine id="l{n}"><Coords points="{points(*box)}"/>'
        f"<TextEquiv><Unicode>{escape(text)}</Unicode></TextEquiv><TextStyle/></TextLine>"
        for n, (box, text) in enumerate(zip(boxes, texts, strict=True))
    ]
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<PcGts xmlns="{namespace}"><!-- exported -->
<Page imageFilename="C:\\scans\\scan 1.png" imageWidth="{SIZE[1]}" imageHeight="{SIZE[0]}">
<ReadingOrder><OrderedGroup id="g">
<RegionRefIndexed index="10" regionRef="below"/><RegionRefIndexed index="2" regionRef="above"/>
</OrderedGroup></ReadingOrder>
<TextRegion id="below"><Coords points="{points(0, 120, 300, 80)}"/>{lines[2]}</TextRegion>
<TextRegion id="above"><Coords points="{points(0, 0, 300, 120)}"/>{lines[0]}{extra}{lines[1]}
<TextEquiv><Unicode>stale</Unicode></TextEquiv></TextRegion>
</Page></PcGts>"""


def alto_file(boxes, texts=TEXTS, version=4, unit="pixel", scale=1):
    def place(*box):
        names = ("HPOS", "VPOS", "WIDTH", "HEIGHT")
        return " ".join(f'{n}="{v * scale}"' for n, v in zip(names, box, strict=True))

    lines = [
        f'<TextLine ID="l{n}" {place(*box)}><String CONTENT={quoteattr(text)}/></TextLine>'
        for n, (box, text) in enumerate(zip(boxes, texts, strict=True))
    ]
    return f"""<?xml version="1.0" encoding="UTF-8"?>
<alto xmlns="http://www.loc.gov/standards/alto/ns-v{version}#">
<Description><MeasurementUnit>{unit}</MeasurementUnit>
<sourceImageInformation><fileName>scan 1.png</fileName></sourceImageInformation></Description>
<Layout><Page WIDTH="{SIZE[1] * scale}" HEIGHT="{SIZE[0] * scale}"><PrintSpace>
<TextBlock ID="above" {place(0, 0, 300, 120)}>{lines[0]}{lines[1]}</TextBlock>
<TextBlock ID="below" {place(0, 120, 300, 80)}>{lines[2]}</TextBlock>
</PrintSpace></Page></Layout></alto>"""
