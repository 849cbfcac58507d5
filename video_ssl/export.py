"""Export one video backbone as ONNX or safetensors."""

if not __package__:  # started by path
    __package__ = __import__("_start").package_of(__file__)

from dataclasses import dataclass
from typing import Any

from common.config import parse_flags
from common.script import run_script
from common.scripts.export import Exportable, write_export
from common.scripts.options import ExportOptions

from .dataset import clip_shape
from .formats.prepared import LIMIT, UNIT_SIDE
from .weights import choose_modality, exported_part, load_trainable, small_clips


@dataclass(frozen=True, kw_only=True)
class Options(ExportOptions):
    """Write one backbone as ONNX or safetensors; of a fine-tuned model, with its classifier."""

    modality: str | None = None
    """Which view's backbone. By default the checkpoint's first, which is RGB's if it has one."""

    def unused(self) -> dict[str, str]:
        return {"cfg": "weights that do not describe themselves"}


def export(options: Options) -> None:
    trained = load_trainable(options.checkpoint)
    modality, cfg = choose_modality(trained, options.modality, options.checkpoint), trained.cfg
    backbone: Any = trained.model.backbones[modality]
    mean, std = backbone.statistics
    flow = {"colors": "xy", "flow_limit": LIMIT, "flow_unit_side": UNIT_SIDE}
    flow["flow"] = trained.flow and trained.flow._asdict()
    difference: dict[str, Any] = {
        "colors": "RGB",
        "difference": "next frame - frame + 128, the last one twice",
    }
    network = Exportable(
        checkpoint=options.checkpoint,
        model=exported_part(trained.model, modality),
        cfg=cfg,
        shape=(len(mean), cfg.long_frames, cfg.crop_size, cfg.crop_size),
        mean=mean,
        std=std,
        preprocessing={
            "short_side": clip_shape(cfg).side_in_evaluation,
            "frame_stride": cfg.stride,
        }
        | {"flow": flow, "difference": difference}.get(modality, {"colors": "RGB"}),
        output="logits" if trained.classes else "features",
        facts={"modality": modality, "classes": trained.classes},
        example=small_clips(cfg, modality)[0].movedim(-1, 1).float(),
    )
    write_export(network, options.out)


if __name__ == "__main__":
    run_script(lambda: export(parse_flags(Options)))
