"""The characters that a network can write."""

from collections import Counter
from collections.abc import Iterable, Mapping


class Alphabet:
    """Characters numbered from 1. Class 0 is CTC's blank."""

    def __init__(self, characters: str) -> None:
        self.characters = characters
        self.classes = len(characters) + 1
        self.class_of = {character: number for number, character in enumerate(characters, 1)}

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Alphabet":
        return cls("".join(sorted({character for text in texts for character in text})))

    def encode(self, text: str) -> list[int]:
        """The classes of the characters that the alphabet has."""
        return [self.class_of[character] for character in text if character in self.class_of]

    def decode(self, classes: Iterable[int]) -> str:
        return "".join(self.characters[number - 1] for number in classes)

    def unknown(self, texts: Iterable[str]) -> Counter[str]:
        return Counter(c for text in texts for c in text if c not in self.class_of)


def describe_characters(counts: Mapping[str, int]) -> str:
    """With code points, since many characters look alike."""
    return ", ".join(f"{c!r} (U+{ord(c):04X}, {n:,}×)" for c, n in Counter(counts).most_common())
