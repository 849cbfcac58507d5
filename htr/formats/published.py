"""The authors' checkpoints: their key names, and the alphabet that they lack."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import require
from common.formats.text import read_text
from common.weights import bare_state

from ..text.alphabet import Alphabet, describe_characters
from .samples import names_images, open_samples

_ENDINGS = {"0.weight": "kernel", "1.weight": "scale", "1.bias": "shift"}
_OUTSIDE_THE_BODY = {
    "Initsq.Initsq.0": "stem.point",
    "Initsq.Initsq.2": "stem.depth",
    "Finsq.0": "output",
}
# Their block has one convolution for both inputs of the gate, and ours one for each half.
_IN_A_BLOCK = {
    "0": ["reduce.point"],
    "1": ["reduce.depth"],
    "3": ["signal.point", "gate.point"],
    "4": ["signal.depth", "gate.depth"],
    "6": ["expand.point"],
    "7": ["expand.depth"],
}


def network_state(stored: Any, path: Path) -> dict[str, Tensor]:
    """A foreign file's weights under our key names: the averaged ones, if it has them."""
    return rename(bare_state(stored, path, "state_dict_ema", "model"))


def rename(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    blocks = {int(match[1]) for key in state if (match := re.match(r"Gatesq\.(\d+)\.sq\.", key))}
    renamed: dict[str, Tensor] = {}
    for key, tensor in state.items():
        module, *ending = key.rsplit(".", 2)
        modules, name = _our_modules(module, blocks), _ENDINGS.get(".".join(ending))
        if modules and name and tensor.ndim:
            parts = zip(modules, tensor.tensor_split(len(modules)), strict=True)
            renamed |= {f"{ours}.{name}": part for ours, part in parts}
        else:
            renamed[key] = tensor
    return renamed


def _our_modules(module: str, blocks: set[int]) -> list[str]:
    if module in _OUTSIDE_THE_BODY:
        return [_OUTSIDE_THE_BODY[module]]
    if not (match := re.fullmatch(r"Gatesq\.(\d+)(?:\.sq\.(\d+))?", module)):
        return []
    layer = sum(number <= int(match[1]) for number in blocks) - 1
    if match[2] is None:
        return [f"body.transition{layer}.point"]
    return [f"body.block{layer}.{part}" for part in _IN_A_BLOCK.get(match[2], [])]


def read_alphabet(path: Path, classes: int, image_root: Path | None) -> Alphabet:
    """From a training set, or from a file of the characters in their classes' order."""
    if names_images(path):
        alphabet = Alphabet.of(sample.text for sample in open_samples(path, image_root))
    else:
        characters = read_text(path).replace("\n", "")
        if len(characters) + 1 != classes:  # else a combining accent is a class of its own
            characters = unicodedata.normalize("NFC", characters)
        repeated = {c: count for c, count in Counter(characters).items() if count > 1}
        require(
            not repeated,
            f"{path} repeats {describe_characters(repeated)}. Write each character once, with no "
            "separators but line breaks; a space counts as a character.",
        )
        alphabet = Alphabet(characters)
    require(
        alphabet.classes == classes,
        f"{path} gives {alphabet.classes - 1} characters, and the weights have {classes - 1}. "
        "Name the list that they were trained on, or a file with their characters in order, the "
        "space included.",
    )
    return alphabet
