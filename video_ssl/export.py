"""Export one video backbone as ONNX or safetensors."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, Literal

if __spec__ is None:  # started by path
    script = Path(__file__).resolve()
    sys.path[0] = str(script.parents[1])
    __spec__ = ModuleSpec(f"{script.parent.name}.{script.stem}", None)

from common.config import answer_help, parse_flags
from common.options import ExportOptions, unless
from common.script import run_script


@dataclass(frozen=True, kw_only=True)
class Options(ExportOptions):
    """Write one backbone as ONNX or safetensors; of a fine-tuned model, with its classifier."""

    modality: Literal["rgb", "flow"] | None = None
    """Which backbone. By default the checkpoint's first, which is RGB's if it has one."""

    def unused(self) -> dict[str, str]:
        return unless(False, "weights that do not describe themselves", "cfg")


if __name__ == "__main__":
    answer_help(Options)  # before the slow imports

from torch import nn

from common.export import Exportable, write_export

from .formats.flow import LIMIT, UNIT_SIDE
from .model import Classifier, choose_modality, load_trained


def export(options: Options) -> None:
    trained = load_trained(options.checkpoint)
    modality, cfg = choose_modality(trained, options.modality, options.checkpoint), trained.cfg
    model: Any = trained.model.backbones[modality]
    mean, std = model.statistics
    if isinstance(trained.model, Classifier):
        model = nn.Sequential(model, trained.model.head)
    flow = {"colors": "xy", "flow_limit": LIMIT, "flow_unit_side": UNIT_SIDE}
    flow["flow"] = trained.flow and trained.flow._asdict()
    network = Exportable(
        model=model,
        cfg=cfg,
        shape=(len(mean), cfg.long_frames, cfg.crop_size, cfg.crop_size),
        mean=mean,
        std=std,
        preprocessing={"short_side": cfg.short_side[0], "frame_stride": cfg.stride}
        | (flow if modality == "flow" else {"colors": "RGB"}),
        output="logits" if trained.classes else "features",
        facts={"modality": modality, "classes": trained.classes},
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(Options)))
