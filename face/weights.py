"""Loading a trained network, and starting or freezing a new one from it."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from common.checkpoint import require_finite_weights
from common.errors import UserError, require, suggest
from common.logs import log
from common.metrics import mean_over_sets
from common.optimizers import Encoder, named_layers
from common.shards import load_whole_state
from common.weights import WeightsFile, open_weights, settle

from .backbones import build_backbone
from .formats import published
from .formats.onnx_files import is_onnx, open_onnx
from .heads import MARGINS, Head, Margin
from .options import Colors, Config


def build_margin(
    name: str, scale: float, margin: float | None, easy_margin: bool, fixed_t: float | None
) -> Margin:
    require(
        name in MARGINS,
        f"--head: there is no {name}.{suggest(name, MARGINS)} Choose from {', '.join(MARGINS)}.",
    )
    options: dict[str, Any] = {} if margin is None else {"margin": margin}
    if fixed_t is not None:
        require(
            MARGINS[name].takes_fixed_t,
            f"--head {name} has no t to fix. Drop --fixed-t, or use curricularface.",
        )
        options["fixed_t"] = fixed_t
    if easy_margin:
        options["easy_margin"] = True
    return MARGINS[name](scale, **options)


def _state_for_rgb(file: WeightsFile, colors: Colors | None) -> dict[str, Tensor]:
    """`colors` is the order that the file's network learnt from. Here all take RGB."""
    if file.is_ours:
        require(not colors, f"{file.path} is ours, and takes RGB. Drop the colour order's flag.")
        return file.state()
    why = "as was asked" if colors else "as files with its key names do"
    colors = colors or published.usual_colors(file.contents, file.path)
    log.info(f"{file.path} takes {colors.upper()}, {why}.")
    return published.backbone_state(file.contents, file.path, colors)


def describe_network(file: WeightsFile, otherwise: Config) -> Config:
    """Our files hold their options. The keys of others tell the network, and no more."""
    if own := file.options(Config, None):
        return own
    name, size = published.recognise_backbone(file.contents, file.path)
    return dataclasses.replace(otherwise, backbone=name, embedding_size=size, drop_path=0.0)


def init_backbone(model: nn.Module, path: Path, colors: Colors | None) -> None:
    file = open_weights(path, Config.TASK)
    state = _state_for_rgb(file, colors)
    if hasattr(model, "timm") and not any(key.startswith("timm.") for key in state):
        state = {f"timm.{key}": value for key, value in state.items()}  # timm's own file
    file.initialise(model, state)


def init_head(head: Head, path: Path) -> None:
    file = open_weights(path, Config.TASK)
    state = file.get("head", {}) if file.is_ours else published.head_state(file.contents, path)
    require("centres" in state, f"{path} holds no head. Give a file that training wrote.")
    theirs, own = state["centres"], head.state_dict()
    require(
        theirs.shape == (head.classes, *head.centres.shape[1:]),
        f"{path} has centres of size {theirs[0].numel()} for {len(theirs):,} people, and this run "
        f"needs size {head.centres[0].numel()} for {head.classes:,}. Use the data, "
        "--embedding-size and --sub-centres that it was trained with, or drop --init-head.",
    )
    used = {name: value for name, value in state.items() if name in own}
    require_finite_weights(used, path, ())
    load_whole_state(head, own | used)
    log.info(f"Loaded the head's {' and '.join(used)} from {path}.")


class Trained(NamedTuple):
    model: nn.Module
    cfg: Config
    threshold: float | None
    """The squared distance below which validation took two faces for the same person."""


def load_trained(
    checkpoint: Path | str,
    cfg: Path | str | None = None,
    colors: Colors | None = None,
    input_range: tuple[float, float] | None = None,
) -> Trained:
    """A network in eval mode, with what is known about it.

    The authors' files do not say how their input is normalised. It is taken to be [-1, 1], unless
    `input_range` or a recipe's `mean` and `std` say otherwise. `colors` is their colour order.
    """
    if is_onnx(checkpoint):
        return Trained(*open_onnx(Path(checkpoint), cfg, colors, input_range))
    file = open_weights(checkpoint, Config.TASK)
    require(not (file.is_ours and input_range), f"{file.path} knows its input. Drop --input-range.")
    options = describe_network(file, (file.options(Config, cfg) or Config()).scaled_to(input_range))
    options = options if file.is_ours else settle(options)
    state = _state_for_rgb(file, colors)
    validation = file.get("validation", {}).get("last") or {}
    threshold = file.get("threshold", mean_over_sets(validation, "threshold"))
    model = build_backbone(
        options.backbone, options.embedding_size, architecture=options.architecture
    )
    return Trained(file.restore(model, state), options, threshold)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The backbone in eval mode: a normalised batch (B, 3, 112, 112) to embeddings (B, D)."""
    return load_trained(checkpoint, cfg).model


def choose_open_options(cfg: Config) -> dict[str, Any]:
    """The network that --init holds, in place of `--backbone auto`."""
    if cfg.backbone != "auto":
        return {}
    if not cfg.init:
        raise UserError("This recipe takes its network from trained weights. Pass them as --init.")
    found = describe_network(open_weights(cfg.init, Config.TASK), cfg)
    return {name: getattr(found, name) for name in cfg.left_open()}


def encoder_of(model: Any) -> Encoder:
    """What --tune and --layer-decay are about: all before the embedding's own layers."""
    if hasattr(model, "timm"):
        return Encoder(model.timm)
    return Encoder(
        model, [model.output] if hasattr(model, "output") else [model.fc, model.features]
    )


def groups_of(model: nn.Module) -> dict[str, list[nn.Module]]:
    """What --freeze can name."""
    return {"backbone": [model], **named_layers(model)}
