"""Export a face backbone as ONNX or safetensors."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.config import parse_flags
from common.errors import require
from common.options import Rgb
from common.script import run_script
from common.scripts.export import Exportable, write_export
from common.scripts.options import ExportOptions

from .formats.faces import TEMPLATE
from .formats.onnx_files import is_onnx
from .inference.options import ForeignInput
from .model import SIZE
from .weights import load_trained


@dataclass(frozen=True, kw_only=True)
class Options(ForeignInput, ExportOptions):
    """Write a face network as ONNX or safetensors, with its preprocessing in the metadata."""

    drop_in: bool = False
    """For InsightFace's runtime: the graph takes RGB in [-1, 1], and adds the mirror image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.drop_in or self.out.suffix.lower() == ".onnx",
            "--drop-in changes the graph, so it needs an --out that ends with .onnx.",
        )


class DropIn(nn.Module):
    """From RGB in [-1, 1] to the mean of a face's embedding and its mirror's."""

    scale: Tensor
    shift: Tensor

    def __init__(self, model: nn.Module, mean: Rgb, std: Rgb) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("scale", 0.5 / torch.tensor(std)[:, None, None])
        self.register_buffer("shift", (1 - 2 * torch.tensor(mean)[:, None, None]) * self.scale)

    def forward(self, images: Tensor) -> Tensor:
        images = images * self.scale + self.shift
        return self.model(torch.cat([images, images.flip(3)])).unflatten(0, (2, -1)).mean(0)


def export(options: Options) -> None:
    require(
        not is_onnx(options.checkpoint),
        f"{options.checkpoint} is an export already. Give the checkpoint that it was made from.",
    )
    model, cfg, threshold = load_trained(
        options.checkpoint, options.cfg, options.colors, options.input_range
    )
    mean, std = cfg.scaled_to((-1, 1) if options.drop_in else None).scaling
    network = Exportable(
        checkpoint=options.checkpoint,
        model=DropIn(model, *cfg.scaling).eval() if options.drop_in else model,
        cfg=cfg,
        shape=(3, SIZE, SIZE),
        mean=mean,
        std=std,
        preprocessing={
            "colors": "RGB",
            "landmarks": TEMPLATE.tolist(),
            "add_mirror": not options.drop_in,
        },
        output="embeddings",
        facts={"threshold": threshold},
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(Options)))
