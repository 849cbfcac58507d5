"""Export a deepfake detector as ONNX or safetensors."""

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

from .model import MEAN, STD, load_trained, trained_methods


def export(options: ExportOptions) -> None:
    model, cfg, classes, crops = load_trained(options.checkpoint, options.cfg)
    network = Exportable(
        model=model,
        cfg=cfg,
        shape=(3, cfg.input_size, cfg.input_size),
        mean=MEAN,
        std=STD,
        preprocessing={"colors": "RGB", "resize": "centre crop" if cfg.centre_crop else "bilinear"},
        output="logits",
        facts={
            "classes": classes or (["real", "fake"] if cfg.classes == 2 else None),
            "crops": crops,
            "methods": trained_methods(options.checkpoint),
        },
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(ExportOptions)))
