"""Class names, and matching a data set's classes to a model's."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from common.doubts import doubt
from common.errors import UserError, name_some, require
from common.formats.names import composed
from common.formats.text import is_comment, pass_over_rows, read_columns, split_fields, whole_number


@functools.cache
def imagenet_names() -> dict[str, str]:
    """ImageNet's 1,000 folder names, in class order, each with its meaning."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {name: info.label_name_to_description(name) for name in info.label_names()}


def readable(name: str) -> str:
    """ "goldfish" for n01443537, and any other name as it is."""
    is_synset = len(name) == 9 and name[0] == "n" and name[1:].isdecimal()
    return imagenet_names().get(name, name).partition(",")[0] if is_synset else name


def synsets_of(names: Sequence[str]) -> list[str | None]:
    """Each name's ImageNet folder, if it is one or is its description, as on the model hub."""
    by_name: dict[str, str] = {}
    for number, (synset, words) in enumerate(imagenet_names().items()):
        by_name |= dict.fromkeys(
            (synset, words.casefold(), f"{words.casefold()} ({number})"), synset
        )
    # Two classes are called crane. Tables number them, or call the machine crane2.
    by_name["crane2"] = by_name.pop("crane")
    if "crane2" in names:
        by_name["crane"] = by_name["crane (134)"]
    return [by_name.get(name.casefold()) for name in names]


class ModelClasses:
    """A model's outputs, found by name or else by number. `names` is None if they are unknown."""

    def __init__(
        self,
        names: Sequence[str] | None,
        count: int,
        order: Literal["either", "natural", "unknown"] = "either",
        fix: str = "",
    ) -> None:
        """`order` is how its trainer numbered folders, and `fix` how it can be given names."""
        self._order, self._fix = order, fix
        self.count, self.named = count, names is not None
        self.names = list(names) if names is not None else [str(n) for n in range(count)]
        self._by_name = {composed(name): index for index, name in enumerate(self.names)}
        folded = {name.casefold(): index for name, index in self._by_name.items()}
        self._by_folded_name = folded if len(folded) == count else {}
        # Where classes are called "1", "2", "10", a number is a name and never a position.
        self._takes_numbers = not any(name.isdecimal() for name in names or ())

    def find(self, name: str) -> int | None:
        name = composed(name)
        index = self._by_name.get(name, self._by_folded_name.get(name.casefold()))
        if index is None and self._takes_numbers and (number := whole_number(name)) is not None:
            return number if 0 <= number < self.count else None
        return index

    def match(self, names: Sequence[str], source: Path, fix: str) -> list[int]:
        """The output of each of a data set's classes, which may be a subset of the model's."""
        found = [self.find(name) for name in names]
        if None in found and self.named:
            by_synset = {s: index for index, s in enumerate(synsets_of(self.names)) if s}
            others = (by_synset.get(synset or "") for synset in synsets_of(names))
            found = [
                other if one is None else one for one, other in zip(found, others, strict=True)
            ]
        if None in found and not self.named and len(names) == self.count:
            return self._by_position(names, source)
        lacking = [name for name, index in zip(names, found, strict=True) if index is None]
        require(
            not lacking,
            f"{source} has classes that the model lacks: {name_some(lacking)}. "
            f"Its {self.count:,} classes are {name_some(self.names, 3)}. {self._fix or fix}",
        )
        return [index for index in found if index is not None]

    def _by_position(self, names: Sequence[str], source: Path) -> list[int]:
        """torchvision sorts folders by their characters. timm ignores case, and reads numbers."""
        from timm.utils import natural_key

        problem = f"The model has no names for its classes, and their order in {source} is unknown."
        require(self._order != "unknown", f"{problem} {self._fix}")
        natural = sorted(names, key=natural_key)
        if self._order == "natural":
            return [natural.index(name) for name in names]
        if natural != list(names):
            doubt(
                f"{problem} timm would take {name_some(natural)}, and we would take "
                f"{name_some(names)}. {self._fix or 'Label the images by number, in a list.'}"
            )
        return list(range(self.count))


def read_class_map(path: Path, teacher: ModelClasses, folders: Sequence[str]) -> list[list[int]]:
    """For each folder, the teacher's outputs that stand for it.

    Rows are `folder teacher_class`, the class by name or number, and a folder may have several.
    Or the file names each of the teacher's classes in order, one on a line.
    """
    lines = read_columns(path, ("folder",), ("teacherclass", "teacher", "class"))
    rows = [(n, split_fields(line)) for n, line in lines if not is_comment(line)]
    position_of = {composed(folder).casefold(): n for n, folder in enumerate(folders)}
    position_of |= {folder: n for n, folder in enumerate(folders)}

    def folder_of(fields: list[str]) -> int | None:
        name = composed(" ".join(fields))
        return position_of.get(name, position_of.get(name.casefold()))

    listed = [folder_of(fields) for _, fields in rows]
    if set(listed) >= set(range(len(folders))):
        require(
            len(rows) == teacher.count == len({tuple(fields) for _, fields in rows}),
            f"{path} names {len(rows):,} classes, and the teacher has {teacher.count:,}. "
            "List each once, without a header, or write rows of `folder teacher_class`.",
        )
        return [[listed.index(folder)] for folder in range(len(folders))]

    outputs: list[set[int]] = [set() for _ in folders]
    unused = {}
    for number, fields in rows:
        folder, output = folder_of(fields[:-1]), teacher.find(fields[-1]) if fields else None
        if folder is None:
            if output is not None:  # a header names no class of the teacher's
                unused[number] = " ".join(fields[:-1])
        elif output is None:
            raise UserError(
                f"{path}, line {number}: the teacher has no class {fields[-1]}. Give a name "
                f"such as {teacher.names[0]}, or a number from 0 to {teacher.count - 1}."
            )
        else:
            outputs[folder].add(output)
    unmapped = [folder for folder, found in zip(folders, outputs, strict=True) if not found]
    require(
        not unmapped,
        f"{path} has no row for the folder {name_some(unmapped)}. "
        "Write two columns: the folder, then the teacher's class.",
    )
    pass_over_rows(path, unused, folders)
    return [sorted(found) for found in outputs]
