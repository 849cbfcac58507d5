"""The characters that a network can write."""

from collections import Counter
from collections.abc import Iterable, Mapping

from .direction import to_display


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
