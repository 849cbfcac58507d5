"""Export a classifier as ONNX or safetensors."""

import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, parse_flags
from common.options import ExportOptions
from common.script import run_script

if __name__ == "__main__":
    answer_help(ExportOptions)  # before the slow imports

from common.export import Exportable, write_export

from .model import load_trained


def export(options: ExportOptions) -> None:
    trained = load_trained(options.checkpoint, options.cfg)
    size, crop_fraction, mean, std = trained.preprocessing
    network = Exportable(
        model=trained.model,
        cfg=trained.cfg,
        shape=(3, size, size),
        mean=mean,
        std=std,
        preprocessing={"colors": "RGB", "resize": "bilinear", "crop_fraction": crop_fraction},
        output="logits",
        facts={"classes": trained.classes.names},
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(ExportOptions)))
