"""Export an OrigamiNet's averaged weights as ONNX or safetensors."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from common.config import parse_flags
from common.script import run_script
from common.scripts.export import Exportable, write_export
from common.scripts.options import ExportOptions

from .pages.canvas import Canvas
from .weights import Trained, choose_alphabet, load_trained, small_input


@dataclass(frozen=True, kw_only=True)
class Options(ExportOptions):
    """Write a trained network as ONNX or safetensors, with its alphabet in the metadata."""

    alphabet: Path | None = None
    """For the authors' weights: the list that they were trained on, or a file of the characters."""
    image_root: Path | None = None
    """The folder that the paths in that list start from. By default the list's own."""


def export(options: Options) -> None:
    trained = load_trained(options.checkpoint, options.cfg)
    alphabet = choose_alphabet(trained, options.alphabet, options.image_root)
    network = exportable(trained._replace(alphabet=alphabet))
    write_export(dataclasses.replace(network, checkpoint=options.checkpoint), options.out)


def exportable(trained: Trained) -> Exportable:
    alphabet = trained.alphabet
    assert alphabet is not None
    canvas, colours = Canvas.of(cfg := trained.cfg), trained.model.layout.colours
    padding = "pad on the right to exactly `width`."
    if canvas.pad_multiple:
        padding = (
            "pad on the right only to the next multiple of `pad_multiple`. The width in `shape` "
            "is a limit: padding up to it, or to a batch's widest line, spoils the reading."
        )
    rule = f"Scale to `height`, squeeze to `width` if it is wider, and {padding}"
    shape = (colours, canvas.height, canvas.width)
    if cfg.join_rows:
        shape = (colours, 4 * canvas.height, min(canvas.width, 512))
        rule = (
            f"Level the page, and scale it until the middle three quarters of a line's strokes are "
            f"{cfg.writing_size} pixels high. It may have any width, and any height above `height`."
        )
    return Exportable(
        model=trained.model,
        cfg=trained.cfg,
        shape=shape,
        mean=[0.0] * colours,
        std=[1.0] * colours,
        preprocessing={
            "colors": canvas.mode,
            "pad": "white",
            **dataclasses.asdict(canvas),
            "width_rule": rule,
        },
        output="logits",
        facts={
            "alphabet": alphabet.characters,
            "blank": 0,
            "right_to_left": alphabet.right_to_left,
        },
        free_width=cfg.shapes_vary,
        free_height=cfg.join_rows,
        example=small_input(trained.cfg),
    )


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(Options)))
