"""An evaluation as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

import numpy as np
from PIL import Image
from rapidfuzz.distance import Levenshtein

from common.formats.images import open_image
from common.metrics import Metrics, format_number
from common.results import write_result

from ..formats.samples import Sample
from ..metrics import confusions, error_rate
from ..text.alphabet import clusters, runs_right_to_left
from ..text.reader import Reading
from .plots import visible

Results = Sequence[tuple[Sample, Reading]]
Table = Sequence[Sequence[str]]

_HEAD = """<!doctype html>
<meta charset="utf-8">
<title>Readings</title>
<style>
body { font-family: sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin-bottom: 1rem }
td, th { padding: .15rem .8rem; text-align: left; border-bottom: 1px solid #ddd }
figure { margin: 0; padding: .8rem 0; border-top: 1px solid #ddd }
figcaption { color: #666; font-size: .85rem; margin-bottom: .3rem }
img { max-width: 100% }
pre { white-space: pre-wrap; margin: .2rem 0; font-size: 1rem }
del { background: #fcc; text-decoration: none }
ins { background: #bdf; text-decoration: none }
</style>"""


def write_report(
    path: Path,
    results: Mapping[str, Results],
    metrics: Mapping[str, Metrics],
    limit: int,
    pictures: Mapping[Path, np.ndarray],
    tables: Mapping[str, Sequence[Table]],
) -> None:
    """`pictures` are those of the samples that have no file. A set may have further `tables`."""
    parts = []
    for name, some in results.items():
        parts.append(f"<h1>{escape(name)}</h1>")
        parts.append(_table(metrics[name], [map(format_number, metrics[name].values())]))
        parts += [_table(rows[0], rows[1:]) for rows in tables[name]]
        parts += _errors(some, limit, pictures)
    write_result(path, "\n".join([_HEAD, *parts]) + "\n")


def _errors(results: Results, limit: int, pictures: Mapping[Path, np.ndarray]) -> Iterator[str]:
    counts = confusions([sample.text for sample, _ in results], [one.text for _, one in results])
    yield "<h2>The commonest confusions</h2>"
    rows = [(visible(true), visible(read), f"{n:,}") for (true, read), n in counts.most_common(20)]
    yield _table(("truth", "reading", "times"), rows)
    worst = sorted(results, key=lambda pair: -error_rate(pair[0].text, pair[1].text))[:limit]
    yield f"<h2>{len(worst):,} of {len(results):,} images, the worst first</h2>"
    yield "<p>Under each is <del>the truth</del>, and then <ins>the reading</ins>.</p>"
    for sample, reading in worst:
        yield (
            f"<figure><figcaption>{escape(str(sample.image))}: error rate "
            f"{error_rate(sample.text, reading.text):.3f}, confidence {reading.confidence:.2f}"
            f'</figcaption><img alt="" src="{_thumbnail(sample.image, pictures)}">'
            f"{_differences(sample.text, reading.text)}</figure>"
        )


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def _differences(truth: str, reading: str) -> str:
    """A tag between a letter and its marks would part them on the screen."""
    above = below = ""
    first, second = clusters(truth), clusters(reading)
    for kind, start, end, read_start, read_end in Levenshtein.opcodes(first, second).as_list():
        true, read = escape("".join(first[start:end])), escape("".join(second[read_start:read_end]))
        above += f"<del>{true}</del>" if true and kind != "equal" else true
        below += f"<ins>{read}</ins>" if read and kind != "equal" else read
    opening = '<pre dir="rtl">' if runs_right_to_left([truth]) else "<pre>"
    return f"{opening}{above}</pre>{opening}{below}</pre>"


def _thumbnail(path: Path, pictures: Mapping[Path, np.ndarray]) -> str:
    image = Image.fromarray(pictures[path]) if path in pictures else open_image(path)
    jpeg = io.BytesIO()
    image.thumbnail((1000, 750))
    image.save(jpeg, "JPEG", quality=70)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
