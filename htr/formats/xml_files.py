"""Reading XML that nobody has vouched for, and writing it back."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

from common.errors import UnreadableSample
from common.formats.folders import read_bytes, span_of
from common.results import write_result

MAX_BYTES, MAX_DEPTH = 50_000_000, 100


def read_xml(path: Path) -> Element:
    """The root, with its comments. No entity is expanded, and no other file is opened."""
    if span_of(path).size > MAX_BYTES:
        raise UnreadableSample(f"{path} has more than {MAX_BYTES:,} bytes. Export single pages.")
    if not (content := read_bytes(path)).strip():
        raise UnreadableSample(f"{path} is empty. Export it again.")
    try:
        _inspect(content, path)
        builder = ElementTree.TreeBuilder(insert_comments=True)
        return ElementTree.fromstring(content, ElementTree.XMLParser(target=builder))
    except (expat.ExpatError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise UnreadableSample(
            f"{path} cannot be read as XML ({error}). Export it again, as UTF-8."
        ) from None


def _inspect(content: bytes, path: Path) -> None:
    depth = 0

    def refuse_declarations(*_: object) -> None:
        raise UnreadableSample(
            f"{path} declares XML entities or default attributes, which could expand without "
            "limit. Write their text out, and remove the DOCTYPE."
        )

    def step(change: int) -> None:
        nonlocal depth
        if (depth := depth + change) > MAX_DEPTH:
            raise UnreadableSample(f"{path} is nested over {MAX_DEPTH} deep. Export it again.")

    parser = expat.ParserCreate()
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse_declarations
    parser.StartElementHandler = lambda *_: step(1)
    parser.EndElementHandler = lambda *_: step(-1)
    parser.Parse(content, True)


def name_of(element: Element) -> str:
    """The tag without its namespace; "" for a comment."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def children(element: Element, *names: str) -> list[Element]:
    return [child for child in element if name_of(child) in names]


def descendants(element: Element, *names: str) -> list[Element]:
    return [each for each in element.iter() if name_of(each) in names]


def new_element(relative: Element, name: str, **attributes: str) -> Element:
    """An element in the namespace of `relative`."""
    return Element(re.sub(r"[^}]*$", name, relative.tag, count=1), attributes)


def add_element(parent: Element, name: str, text: str | None = None, **attributes: str) -> Element:
    parent.append(child := new_element(parent, name, **attributes))
    child.text = text
    return child


def free_ids(root: Element, stem: str) -> Iterator[str]:
    """`STEM0`, `STEM1` and so on, without those that the document uses."""
    used = {each.get(key) for each in root.iter() for key in ("id", "ID")}
    return (name for number in itertools.count() if (name := f"{stem}{number}") not in used)


def write_xml(path: Path, root: Element) -> None:
    with contextlib.suppress(ValueError):  # without a namespace there is no prefix to avoid
        ElementTree.register_namespace("", root.tag[1 : root.tag.index("}")])
    ElementTree.indent(root)
    write_result(path, ElementTree.tostring(root, "UTF-8", xml_declaration=True))
