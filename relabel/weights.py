"""Building a classifier, and loading a trained one: ours, the authors', or a library's."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.colors import Normalize
from common.encoders import SOURCES, build_encoder, describe, is_clip
from common.errors import UserError, cannot_get, require
from common.optimizers import Encoder, configure_batch_norm
from common.weights import open_weights, settle

from .augmentation import Preprocessing
from .dataset import preprocessing_of
from .formats import timm_files
from .formats.classes import ModelClasses, imagenet_names
from .formats.clip import load_clip
from .formats.prompts import Prompts, prompts_for
from .model import count_outputs, library_of, tiny
from .options import Config

_STATE_KEYS = ("state_dict_ema", "state_dict", "model")
"""In other people's checkpoints. As in timm's load_checkpoint, an average comes first."""


def build_network(
    name: str,
    classes: int,
    size: int,
    pretrained: bool = False,
    drop_path: float = 0.0,
    architecture: str | None = None,
) -> nn.Module:
    library, bare = library_of(name)
    require(
        library == "timm" or not drop_path,
        f"--drop-path needs one of timm's models, and {name} is not. Try --model timm/resnet50.",
    )
    if library == "ours":
        if pretrained:
            raise UserError("--pretrained: tiny has no published weights. Choose another --model.")
        return tiny(classes)
    if library == "timm":
        depth: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
        return build_encoder(name, pretrained, size, architecture, num_classes=classes, **depth)

    import torchvision

    options: dict[str, Any] = {"image_size": size} if bare.startswith("vit_") else {}
    if bare in ("googlenet", "inception_v3"):  # which would return extra logits in training
        options = {"aux_logits": False, "init_weights": True, "transform_input": True}
    model = torchvision.models.get_model(bare, num_classes=classes, **options)
    if pretrained:
        own, published = model.state_dict(), load_published(name)[0].state_dict()
        fitting = {k: v for k, v in published.items() if k in own and own[k].shape == v.shape}
        model.load_state_dict(fitting, strict=False)
    return model


def encoder_of(model: Any) -> Encoder:
    """What --tune and --layer-decay are about: all but the last layer."""
    if hasattr(model, "get_classifier"):
        last = model.get_classifier()  # a distilled model has two
    else:
        last = [layer for layer in model.modules() if list(layer.parameters(recurse=False))][-1]
    return Encoder(model, last if isinstance(last, tuple) else [last])


def new_model(cfg: Config, classes: int, resumed: bool) -> nn.Module:
    pretrained = cfg.pretrained and not resumed
    model = build_network(
        cfg.model, classes, cfg.input_size, pretrained, cfg.drop_path, cfg.architecture
    )
    configure_batch_norm(model, cfg.bn_momentum, cfg.bn_eps)
    count_outputs(model, cfg.input_size)
    if cfg.init and not resumed:
        file = open_weights(cfg.init, Config.TASK)
        file.initialise(model, file.state(*_STATE_KEYS))
    return model


def scaling_of_init(cfg: Config) -> dict[str, Any]:
    """For `settle`: the mean and deviation that timm's weights in --init were trained with."""
    if not cfg.init:
        return {}
    if folder := timm_files.folder_name(cfg.init):
        theirs: Any = describe(folder)
    elif timm_files.is_checkpoint(stored := open_weights(cfg.init, cfg.TASK).contents):
        theirs = timm_files.options_of_checkpoint(stored)
    else:
        return {}
    return {name: getattr(theirs, name) for name in ("mean", "std") if getattr(cfg, name) is None}


def load_published(name: str) -> tuple[Any, dict[str, Any]]:
    """A library's trained model, and the options that describe it and its input."""
    library, bare = library_of(name)
    if library == "timm":
        model = build_encoder(name, pretrained=True)
        return model, timm_files.input_options(name, model.pretrained_cfg, {})

    import torchvision

    try:
        weights = torchvision.models.get_model_weights(bare).DEFAULT
        model = torchvision.models.get_model(bare, weights=weights)
    except Exception as error:
        raise cannot_get(name, error) from None
    known = weights.transforms()
    size = known.crop_size[0]
    inputs = {"crop_fraction": size / known.resize_size[0], "mean": known.mean, "std": known.std}
    return model, {"model": name, "image_size": size, **inputs}


_FILE_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin")


class Trained(NamedTuple):
    model: nn.Module
    classes: ModelClasses
    preprocessing: Preprocessing
    cfg: Config

    def behind_normalisation(self, device: torch.device) -> nn.Module:
        """The network on a device, so that it takes uint8 (B, H, W, 3)."""
        normalize = Normalize(self.preprocessing.mean, self.preprocessing.std)
        return nn.Sequential(normalize, self.model).to(device).eval()


def names_clip(source: Path | str) -> bool:
    return is_clip(str(source)) and not Path(source).exists()


def prompts_of(source: Path | str, classes: list[str] | None, file: Path | None) -> Prompts | None:
    """None unless `source` is CLIP."""
    if names_clip(source):
        return prompts_for(classes, file)
    require(not file, f"{source} has classes of its own. Drop --classes, which is for clip.")
    return None


def load_trained(
    source: Path | str, cfg: Path | str | None = None, prompts: Prompts | None = None
) -> Trained:
    """A checkpoint, the authors' weights, or a name such as timm/resnet18.a1_in1k, in eval mode.

    The authors' files are taken for a ResNet-50, unless `cfg` names another recipe.
    timm's training checkpoints describe themselves. `clip` has the classes of `prompts`.
    """
    if names_clip(source):
        if not prompts:
            raise UserError("CLIP has no classes of its own. Train a student on its label maps.")
        clip, known = load_clip(str(source), prompts)
        size, mean, std = known["size"][0], tuple(known["mean"]), tuple(known["std"])
        options = Config(model=str(source), image_size=size, crop_fraction=1.0, mean=mean, std=std)
        classes = ModelClasses(list(prompts), len(prompts))
        return Trained(clip.eval(), classes, preprocessing_of(options), options)
    path = Path(source)
    is_name = len(path.parts) == 1 or path.parts[:-1] in (("timm",), ("torchvision",))
    is_name = (is_name and path.suffix not in _FILE_SUFFIXES) or str(path).startswith(SOURCES)
    if name := path.as_posix() if is_name and not path.exists() else timm_files.folder_name(path):
        model, described = load_published(name)
        options = settle(Config(**described))
        listed = getattr(model, "pretrained_cfg", {}).get("label_names")
        fix = "Add label_names to its config.json."
        classes = _classes(listed, count_outputs(model, options.input_size), name, fix)
        return Trained(model.eval(), classes, preprocessing_of(options), options)

    file = open_weights(path, Config.TASK)
    state, names = file.state(*_STATE_KEYS), file.get("classes")
    is_timms = timm_files.is_checkpoint(file.contents)
    options = file.options(Config, cfg) or (
        timm_files.options_of_checkpoint(file.contents) if is_timms else Config()
    )
    options = options if file.is_ours else settle(options)
    count = len(names) if names else _classes_in(state, options, path)
    model = build_network(
        options.model, count, options.input_size, architecture=options.architecture
    )
    configure_batch_norm(model, options.bn_momentum, options.bn_eps)
    if is_timms:
        classes = timm_files.classes_of_checkpoint(file.contents, path, count)
    else:
        classes = _classes(names, count, path)
    return Trained(file.restore(model, state), classes, preprocessing_of(options), options)


def _classes(names: list[Any] | None, count: int, source: object, fix: str = "") -> ModelClasses:
    """Without names, 1,000 outputs are ImageNet's."""
    if not names and count != 1000:
        return ModelClasses(None, count, fix=fix)
    names = list(map(str, names or imagenet_names()))
    require(
        len(names) == count,
        f"{source} has {len(names):,} names for {count:,} outputs. Correct them.",
    )
    return ModelClasses(names, count)


def load_model(checkpoint: Path | str, cfg: Path | str | None = None) -> nn.Module:
    """The network in eval mode: a normalised batch (B, 3, H, W) to logits (B, classes)."""
    return load_trained(checkpoint, cfg).model


def _classes_in(state: dict[str, Tensor], cfg: Config, path: Path) -> int:
    model = build_network(cfg.model, 2, cfg.input_size, architecture=cfg.architecture)
    last_layer = list(model.state_dict())[-1]
    require(
        last_layer in state,
        f"{path} does not hold a {cfg.model}. Pass a recipe that names its model as --cfg.",
    )
    return len(state[last_layer])
