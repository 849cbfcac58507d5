"""Export a deepfake detector as ONNX or safetensors."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from common.config import parse_flags
from common.script import run_script
from common.scripts.export import Exportable, write_export
from common.scripts.options import ExportOptions

from .model import MEAN, STD
from .weights import fitted_grounds, load_trained, trained_methods


def export(options: ExportOptions) -> None:
    model, cfg, classes, crops = load_trained(options.checkpoint, options.cfg)
    grounds = fitted_grounds(options.checkpoint)
    network = Exportable(
        checkpoint=options.checkpoint,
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
            "threshold": grounds and grounds.threshold,
            "grounds": grounds and grounds.stored(),
        },
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(ExportOptions)))
