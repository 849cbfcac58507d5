"""Export a classifier as ONNX or safetensors."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from common.config import parse_flags
from common.script import run_script
from common.scripts.export import Exportable, write_export
from common.scripts.options import ExportOptions

from .weights import load_trained


def export(options: ExportOptions) -> None:
    trained = load_trained(options.checkpoint, options.cfg)
    size, crop_fraction, mean, std, crop_mode, resize = trained.preprocessing
    network = Exportable(
        checkpoint=options.checkpoint,
        model=trained.model,
        cfg=trained.cfg,
        shape=(3, size, size),
        mean=mean,
        std=std,
        preprocessing={"colors": "RGB", "resize": resize, "crop_fraction": crop_fraction}
        | ({"crop_mode": crop_mode} if crop_mode else {}),
        output="logits",
        facts={"classes": trained.classes.names},
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(ExportOptions)))
