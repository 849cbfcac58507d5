"""The characters that a network can write, and the order that it writes them in.

A network reads in display order, and people type in logical order. A line without right-to-left
letters is the same in both.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

_RIGHT_TO_LEFT = ("R", "AL")
_UNSEEN = ("BN", "LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")


class Alphabet:
    """Characters numbered from 1. Class 0 is CTC's blank.

    `right_to_left` is the direction of a line that mixes both kinds of letters.
    """

    def __init__(self, characters: str, right_to_left: bool = False) -> None:
        self.characters, self.right_to_left = characters, right_to_left
        self.classes = len(characters) + 1
        self.class_of = {character: number for number, character in enumerate(characters, 1)}

    @classmethod
    def of(cls, texts: Iterable[str], right_to_left: bool = False, more: str = "") -> "Alphabet":
        shown = {character for text in texts for character in to_display(text, right_to_left)}
        return cls("".join(sorted(shown.union(more))), right_to_left)

    def target(self, transcript: str) -> list[int]:
        """What the network should write: `encode`, in the order that the page shows."""
        return self.encode(to_display(transcript, self.right_to_left))

    def encode(self, text: str) -> list[int]:
        """The classes of the characters that the alphabet has."""
        return [self.class_of[character] for character in text if character in self.class_of]

    def decode(self, classes: Iterable[int]) -> str:
        return "".join(self.characters[number - 1] for number in classes)

    def unknown(self, texts: Iterable[str]) -> Counter[str]:
        shown = (to_display(text, self.right_to_left) for text in texts)
        return Counter(c for text in shown for c in text if c not in self.class_of)


def describe_characters(counts: Mapping[str, int]) -> str:
    """With code points, since many characters look alike."""
    return ", ".join(f"{c!r} (U+{ord(c):04X}, {n:,}×)" for c, n in Counter(counts).most_common())


def clusters(text: str) -> list[str]:
    """Each character, with the combining marks and joiners that follow it."""
    found: list[str] = []
    for character in text:
        is_mark = unicodedata.category(character).startswith("M")
        if found and (is_mark or unicodedata.bidirectional(character) in _UNSEEN):
            found[-1] += character
        else:
            found.append(character)
    return found


def has_right_to_left(text: str) -> bool:
    return any(unicodedata.bidirectional(character) in _RIGHT_TO_LEFT for character in set(text))


def runs_right_to_left(texts: Iterable[str]) -> bool:
    """Whether most of the letters do. That decides how a mixed line is laid out."""
    kinds = Counter[str]()
    for character, count in Counter("".join(texts)).items():
        kinds[unicodedata.bidirectional(character)] += count
    return sum(kinds[kind] for kind in _RIGHT_TO_LEFT) > kinds["L"]


def to_display(text: str, right_to_left: bool) -> str:
    """Each line's glyphs from left to right, by Unicode's bidirectional algorithm."""
    if not has_right_to_left(text):
        return text
    lines = (_numbered(line, 0) for line in text.split("\n"))
    return "\n".join(_joined(_reorder(line, right_to_left)) for line in lines)


Placed = list[tuple[str, int]]
"""Clusters, each with the place of its first character in the text that it came from."""


def to_logical(shown: str, right_to_left: bool) -> tuple[str, list[int]]:
    """Undoes `to_display`. Also returns where in `shown` each character was."""
    if not has_right_to_left(shown):
        return shown, list(range(len(shown)))
    placed: Placed = []
    start = 0
    for text in shown.split("\n"):
        line = _numbered(text, start)
        # The algorithm nearly undoes itself. It needs a number's context, which may lie either way.
        guesses = [_reorder(line, right_to_left), _reorder(line[::-1], right_to_left)[::-1]]
        fitting = (one for one in guesses if _joined(_reorder(one, right_to_left)) == text)
        start += len(text) + 1
        placed += [*next(fitting, guesses[0]), ("\n", start - 1)]
    places = [place + offset for cluster, place in placed[:-1] for offset in range(len(cluster))]
    return _joined(placed[:-1]), places


def _numbered(line: str, start: int) -> Placed:
    found = clusters(line)
    return list(zip(found, accumulate(map(len, found), initial=start), strict=False))


def _joined(placed: Placed) -> str:
    return "".join(cluster for cluster, _ in placed)


def _reorder(line: Placed, right_to_left: bool) -> Placed:
    """python-bidi's steps one by one, since its `get_display` does not tell what went where."""
    if not has_right_to_left(_joined(line)):
        return line
    from bidi import algorithm

    storage = algorithm.get_empty_storage()
    storage |= {"base_level": int(right_to_left), "base_dir": "R" if right_to_left else "L"}
    is_plain = [unicodedata.bidirectional(c[0]) not in ("", "B", "S", *_UNSEEN) for c, _ in line]
    bases = "".join(c[0] if plain else "!" for (c, _), plain in zip(line, is_plain, strict=True))
    algorithm.get_embedding_levels(bases, storage)
    for number, entry in enumerate(storage["chars"]):
        entry["number"] = number
    algorithm.explicit_embed_and_overrides(storage, False)
    algorithm.resolve_weak_types(storage, False)
    algorithm.resolve_neutral_types(storage, False)
    algorithm.resolve_implicit_levels(storage, False)
    algorithm.reorder_resolved_levels(storage, False)
    algorithm.apply_mirroring(storage, False)
    placed = []
    for entry in storage["chars"]:
        cluster, place = line[entry["number"]]
        placed.append((entry["ch"] + cluster[1:] if is_plain[entry["number"]] else cluster, place))
    return placed
