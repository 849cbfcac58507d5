"""Lists of pairs that name their images, and telling CPLFW's from a list of people."""

import re
from pathlib import Path

import numpy as np

from common.errors import UserError, require
from common.formats.images import IMAGE_SUFFIXES
from common.formats.lists import LabelledFiles, labelled_rows
from common.formats.text import is_comment, is_header, read_table_lines, split_fields, whole_number

ListedPair = tuple[str, str, bool]
"""Two paths, and whether they show the same person."""

_ENDING = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_GAP = r'[\s,;|"]'
_TWO_IMAGES = re.compile(rf"(.*?{_ENDING}){_GAP}+(.+{_ENDING})(?:{_GAP}+(.*))?", re.IGNORECASE)
_FLAG_FIRST = re.compile(rf'"?([01]|-1|true|false|same|different){_GAP}+(.*)', re.IGNORECASE)
_WORDS = {"true": True, "same": True, "false": False, "different": False}


def read_image_pairs(path: Path) -> list[ListedPair] | None:
    """None if it is a list of people, or in LFW's form."""
    lines = [(number, line) for number, line in read_table_lines(path) if not is_comment(line)]
    named = [line for _, line in lines[:10] if re.search(_ENDING, line, re.IGNORECASE)]
    if not named:
        return None
    if _TWO_IMAGES.fullmatch(named[0][:2000]):
        return _one_to_a_line(path, lines)
    rows = list(labelled_rows(path, IMAGE_SUFFIXES, label_optional=True))
    numbers = [whole_number(label) for _, _, label in rows]
    names = [name for _, name, _ in rows]
    if None in numbers or not _are_pairs(path, names, np.array(numbers)):
        return None
    return [(names[n], names[n + 1], numbers[n] != 0) for n in range(0, len(rows), 2)]


def lists_pairs(path: Path, files: LabelledFiles) -> bool:
    """Whether what was read as `path label` lines is in fact CPLFW's `image flag` lines."""
    if files.classes[0] != "0" or len(files.classes) > 11:  # CALFW's flag is the fold, from 1 to 10
        return False
    return _are_pairs(path, list(files.paths), files.labels)


def _are_pairs(path: Path, names: list[str], flags: np.ndarray) -> bool:
    """Two lines for each pair, with the flag 0 for different people."""
    has_their_form = len(flags) % 2 == 0 and (flags[::2] == flags[1::2]).all()
    if "pair" in path.name.lower():
        require(
            has_their_form,
            f"{path} does not have two `image flag` lines with one flag for each pair. Copy it "
            "again; or if it lists people, take `pair` out of its name.",
        )
        return True
    if not has_their_form or not 0.25 <= (flags == 0).mean() < 1 or "people" in path.name.lower():
        return False
    people = np.array(list(map(_person, names)))
    if len(set(people)) > 1 and (people[::2] == people[1::2])[flags[::2] != 0].all():
        return bool((people[::2] != people[1::2])[flags[::2] == 0].any())
    raise UserError(
        f"{path} could list people, or pairs on two lines each as CPLFW does. "
        "Put `people` or `pairs` into its name."
    )


def _person(name: str) -> str:
    folder, _, file = name.rpartition("/")
    return f"{folder}/{re.sub(r'[-_ ]*[0-9]*[.][^.]*$', '', file)}"


def _one_to_a_line(path: Path, lines: list[tuple[int, str]]) -> list[ListedPair]:
    """`a.jpg b.jpg 1`, `1 a.jpg b.jpg`, or with no flag if each person has a folder."""
    pairs: list[ListedPair] = []
    for count, (number, line) in enumerate(lines):
        match = _TWO_IMAGES.fullmatch(line[:2000].replace("\\", "/"))
        if not (match or pairs) and (is_header(split_fields(line), count) or count == 0):
            continue
        first, second, flag = match.groups("") if match else ("", "", "?")
        if not (flag := flag.strip(' \t,;|"')) and (leading := _FLAG_FIRST.fullmatch(first)):
            flag, first = leading.groups()
        first = first.lstrip('"')
        folders = [name.rpartition("/")[0] for name in (first, second)]
        is_same = {1: True, 0: False, -1: False, None: _WORDS.get(flag.lower())}.get(
            whole_number(flag)
        )
        is_same = folders[0] == folders[1] if not flag and all(folders) else is_same
        if is_same is None and match and len(cells := split_fields(flag)) > 1:
            raise UserError(
                f"{path}, line {number}: there is one more column after the images, in "
                f"`{' '.join(cells)[:120]}`. Keep only the one that says if they show one person."
            )
        if is_same is None:
            raise UserError(
                f"{path}, line {number}: cannot read `{line[:120]}`. Write two images and then 1 "
                "for the same person, or 0 for different people."
            )
        pairs.append((first, second, is_same))
    return pairs
