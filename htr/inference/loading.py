"""The options that evaluate.py and predict.py share, and the reader that they describe."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt

from common.errors import require
from common.inference import Inference
from common.options import unless
from common.scripts.fast import speed_up
from common.scripts.options import InferenceOptions

from .. import migrations
from ..finder.cutting import LineCutter
from ..finder.judging import Judge
from ..formats.scans import Cut
from ..options import Config
from ..pages.framing import canvas_of
from ..text.reader import Reader
from ..weights import choose_alphabet, load_trained
from .language_model import BeamSearch, read_language_model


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


class Loaded(NamedTuple):
    cfg: Config
    reader: Reader
    cut: Cut
    cutter: LineCutter | None
    """Without one, an image is read whole."""


def load_reader(options: ReadingOptions, image_root: Path | None, device: torch.device) -> Loaded:
    trained = load_trained(options.checkpoint, options.cfg)
    model, cfg = trained.model.requires_grad_(False), trained.cfg
    speed_up(model, options.precision, device)
    alphabet, search = choose_alphabet(trained, options.alphabet, image_root), None
    if text := options.language_model:
        grams = read_language_model(text, alphabet, cfg.spelling, options.lm_order)
        search = BeamSearch(grams, options.lm_weight, options.lm_bonus, options.beam)
    always, never = options.find_lines == "always", options.find_lines == "never"
    canvas = canvas_of(cfg, None if never else options.finder)
    reader = Reader(model, alphabet, canvas, Inference.of(options, device), search)

    cut = migrations.UNRECORDED_CUT if cfg.cut == "auto" else cfg.cut
    require(
        not (always and model.layout.reads_pages),
        f"{options.checkpoint} reads whole pages. Drop --find-lines always.",
    )
    if never or model.layout.unfolds:
        return Loaded(cfg, reader, cut, None)
    direction, judge = alphabet.right_to_left, Judge(reader.glance)
    cutter = LineCutter(options.finder, device, options.precision, always, cut, direction, judge)
    if options.finder != ReadingOptions.finder:
        cutter.finder  # noqa: B018 (a wrong file is refused before any work)
    if model.layout.joins_rows:
        return Loaded(cfg, replace(reader, pose_of=cutter.pose_of), cut, None)
    return Loaded(cfg, reader, cut, cutter)
