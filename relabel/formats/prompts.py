"""The words that CLIP gets for each class: from its name, or from a file of descriptions."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.doubts import doubt
from common.errors import name_some, require
from common.formats.names import composed
from common.formats.text import is_comment, pass_over_rows, read_table_lines, split_fields

from .classes import imagenet_names, synsets_of

Prompts = dict[str, list[str]]
_SEPARATOR = r"\s*(?:[\t,;|]|:\s)\s*"
_BETWEEN_CELLS = "\t\t\t"
_COLUMNS = (
    ("class", "classes", "classname", "name", "label", "folder"),
    ("description", "prompt", "text", "caption"),
)
_MOST_TITLE_LINES = 5


def prompts_for(classes: Sequence[str] | None, file: Path | None = None) -> Prompts:
    """Each class with its prompts. Without `classes`, they are those that the file lists."""
    described = read_descriptions(file, classes) if file else {c: [] for c in classes or ()}
    require(
        len(described) >= 2,
        "CLIP chooses among two or more classes. List them in a file, one on each line, and pass "
        "it as --classes.",
    )
    names = list(described)
    words = dict(zip(names, _words(names), strict=True))
    if numbers := [name for name in names if name.isdecimal() and not described[name]]:
        doubt(
            f"CLIP is told no more than the numbers {name_some(numbers)}. "
            "Describe those classes in a file, as `class, description`, and pass it as --classes."
        )
    prompts = {name: described[name] or [f"a photo of a {words[name]}."] for name in names}
    uses = Counter(repr(each).casefold() for each in prompts.values())
    alike = [name for name in names if uses[repr(prompts[name]).casefold()] > 1]
    require(
        not alike,
        f"CLIP would get the same words for {name_some(alike)}. Describe each in --classes.",
    )
    return prompts


def _words(names: list[str]) -> list[str]:
    from timm.data import ImageNetInfo

    known, synsets = imagenet_names(), synsets_of(names)
    words = [
        known[synset].partition(",")[0] if synset else re.sub(r"^\d+[._-](?=\D)", "", name)
        for name, synset in zip(names, synsets, strict=True)
    ]  # 001.Black_footed_Albatross loses its number
    uses, info = Counter(map(str.casefold, words)), ImageNetInfo()
    return [  # ImageNet has two cranes, cardigans and maillots
        info.label_name_to_description(synset, detailed=True)
        if synset and uses[word.casefold()] > 1
        else word.replace("_", " ")
        for word, synset in zip(words, synsets, strict=True)
    ]


def read_descriptions(path: Path, classes: Sequence[str] | None) -> Prompts:
    """Rows of `class` or `class, description`. A class may have several."""
    known = {composed(name).casefold(): name for name in classes or ()}
    known |= {composed(name): name for name in classes or ()}
    described: Prompts = {name: [] for name in classes or ()}
    listed, unused = set(), {}
    rows = list(_rows(path, known))
    if not classes:
        _refuse_title(rows, path)
    # Names may hold commas if tabs alone part the columns.
    gaps = [(gap[0], line) for _, line in rows if (gap := re.search(_SEPARATOR, line))]
    has_tabs = all("\t" in line for _, line in gaps) and any("\t" in gap for gap, _ in gaps)
    for number, line in rows:
        name, description = _split_known(line, known) if classes else _split_new(line, has_tabs)
        require(
            classes or not re.match(rf"\d+(?:{_SEPARATOR}|[.)]? )\D", line),
            f"{path}, line {number}: `{line[:80]}` starts with a number. Put the class's name "
            "first, with _ for a space after a number.",
        )
        if name is None:
            unused[number] = _split_new(line, has_tabs)[0]
            continue
        name = name if classes else known.setdefault(name.casefold(), name)
        listed.add(name)
        description = description.strip("\t,;| ").replace("\t", " ")
        described.setdefault(name, []).extend(filter(None, [description]))
    lacking = [name for name in described if name not in listed]
    require(
        not lacking,
        f"{path} has no row for the class {name_some(lacking)}. Add one for each. "
        "Images without labels belong in one folder, with no subfolders.",
    )
    pass_over_rows(path, unused, described)
    return described if classes else dict(sorted(described.items()))


def _rows(path: Path, known: dict[str, str]) -> Iterator[tuple[int, str]]:
    """A header, below any title, may put the two columns anywhere among others."""
    rows = list(_without_markdown(path))
    places: list[int] = []
    for above, (_, line) in enumerate(rows[:_MOST_TITLE_LINES]):
        columns = [re.sub("[^a-z]", "", cell.lower()) for cell in split_fields(line)]
        name, text = ([columns.index(c) for c in kind if c in columns][:1] for kind in _COLUMNS)
        is_lone = len(columns) == 1 and not above and columns[0] not in known
        if name and (text or is_lone):
            rows = rows[above + 1 :]
            if text and (name + text, len(columns)) != ([0, 1], 2):
                places = name + text
            break
    for number, line in rows:
        require(
            line.count('"') % 2 == 0,
            f"{path}, line {number}: a quote is left open. Write each row on one line.",
        )
        cells = split_fields(line)
        if places:
            cells = [cells[place] for place in places if place < len(cells)]
        is_split = places or '"' in line
        yield number, _BETWEEN_CELLS.join(cells) if is_split else line


def _without_markdown(path: Path) -> Iterator[tuple[int, str]]:
    """Without headings, rules, bullets, and the bars around a table."""
    lines = dict(read_table_lines(path))
    for number, line in lines.items():
        is_underlined = re.fullmatch("=+|-{3,}", lines.get(number + 1, "")) and number == min(lines)
        is_heading = is_underlined or re.fullmatch(r"[^:]*:", line) or is_comment(line)
        if not (is_heading or re.fullmatch(r"[-=|: ]{3,}", line)):
            yield number, composed(re.sub(r"^[-*•] +|^\| *| *\|$", "", line))


def _refuse_title(rows: list[tuple[int, str]], path: Path) -> None:
    """With no data to compare with, it shows by its words, or by the gap below it."""
    if len(rows) < 3:
        return
    numbers = [number for number, _ in rows]
    first, *others = (_split_new(line, False)[0] for _, line in rows)
    stands_apart = numbers[1] > numbers[0] + 1 and numbers[-1] - numbers[1] == len(rows) - 2
    stands_apart &= first == rows[0][1]  # a title has no description
    is_long = len(first.split()) > 1 + max(len(name.split()) for name in others)
    if stands_apart or is_long or re.search(r"(?i)\b(classes|labels|categories|list)\b", first):
        doubt(
            f"{path}, line {numbers[0]}: `{first[:80]}` looks like a title, and would be a class. "
            "Start a title with `# `."
        )


def _split_known(line: str, known: dict[str, str]) -> tuple[str | None, str]:
    """A name may hold spaces and commas, so the longest that the line starts with is its class."""
    for gap in reversed(list(re.finditer(rf"{_SEPARATOR}|\s+|$", line))):
        start = line[: gap.start()]
        if name := known.get(start, known.get(start.casefold())):
            return name, line[gap.end() :]
    return None, ""


def _split_new(line: str, has_tabs: bool) -> tuple[str, str]:
    gap = "\t" if has_tabs else rf"{_SEPARATOR}|(?<=^n\d{{8}}) "  # a synset and its words
    gap = _BETWEEN_CELLS if _BETWEEN_CELLS in line else gap
    name, *description = re.split(gap, line, maxsplit=1)
    return name.strip(), "".join(description)
