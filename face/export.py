"""Export a face backbone as ONNX or safetensors."""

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

from .alignment import TEMPLATE
from .formats.faces import SIZE
from .model import load_trained


def export(options: ExportOptions) -> None:
    model, cfg, threshold = load_trained(options.checkpoint, options.cfg)
    network = Exportable(
        model=model,
        cfg=cfg,
        shape=(3, SIZE, SIZE),
        mean=cfg.mean,
        std=cfg.std,
        preprocessing={"colors": "RGB", "landmarks": TEMPLATE.tolist(), "add_mirror": True},
        output="embeddings",
        facts={"threshold": threshold},
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(ExportOptions)))
