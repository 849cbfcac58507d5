"""The options that evaluate.py and predict.py share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from common.options import unless
from common.scripts.options import InferenceOptions


@dataclass(frozen=True, kw_only=True)
class ReadingOptions(InferenceOptions):
    """What evaluate.py and predict.py both take."""

    alphabet: Path | None = None
    """For the authors' weights: the list they were trained on, or a file of their characters."""
    batch_size: int = 16
    """Images loaded at once, on each rank. Large pages pass through the network one by one."""
    find_lines: Literal["auto", "always", "never"] = "auto"
    """auto finds the lines of a page that has no XML, or its scale; always ignores the XML."""
    finder: Path = Path("finder")
    """A checkpoint of train_finder.py. By default the shipped one."""
    language_model: Path | None = None
    """A plain text in the same language and spelling. Its character n-grams guide a beam search."""
    lm_weight: NonNegativeFloat = 0.5
    """How much the language model counts beside the network."""
    lm_bonus: float = 1.0
    """Added for each character, since the language model prefers short texts."""
    lm_order: PositiveInt = 6
    """The length of the n-grams."""
    beam: PositiveInt = 24
    """How many readings the search keeps."""

    def unused(self) -> dict[str, str]:
        search = ("lm_weight", "lm_bonus", "lm_order", "beam")
        finds = unless(self.find_lines != "never", "--find-lines auto or always", "finder")
        return finds | unless(self.language_model, "--language-model", *search)
