"""Export a face backbone as ONNX or safetensors."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from common.config import answer_help, parse_flags
from common.script import run_script
from common.scripts.options import ExportOptions

if __name__ == "__main__":
    answer_help(ExportOptions)  # before the slow imports

from common.scripts.export import Exportable, write_export

from .alignment import TEMPLATE
from .model import SIZE
from .weights import load_trained


def export(options: ExportOptions) -> None:
    model, cfg, threshold = load_trained(options.checkpoint, options.cfg)
    network = Exportable(
        model=model,
        cfg=cfg,
        shape=(3, SIZE, SIZE),
        mean=cfg.scaling[0],
        std=cfg.scaling[1],
        preprocessing={"colors": "RGB", "landmarks": TEMPLATE.tolist(), "add_mirror": True},
        output="embeddings",
        facts={"threshold": threshold},
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(ExportOptions)))
