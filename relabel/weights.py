"""Building a classifier, and loading a trained one: ours, the authors', or a library's."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.colors import Normalize
from common.encoders import SOURCES, build_encoder, is_clip
from common.errors import UserError, cannot_get, require
from common.optimizers import Encoder, configure_batch_norm
from common.weights import open_weights, settle

from .dataset import Preprocessing, preprocessing_of
from .formats.classes import ModelClasses, imagenet_names
from .formats.clip import load_clip
from .formats.prompts import Prompts, prompts_for
from .model import count_outputs, library_of, tiny
from .options import Config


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
        file.initialise(model, file.state("state_dict", "model"))
    return model


def load_published(name: str) -> tuple[nn.Module, Preprocessing]:
    """A library's trained model, with the input that it expects."""
    library, bare = library_of(name)
    if library == "timm":
        model = build_encoder(name, pretrained=True)
        known = model.pretrained_cfg
        size, fraction = known["input_size"][-1], known.get("crop_pct", 0.875)
        return model, Preprocessing(size, fraction, known["mean"], known["std"])

    import torchvision

    try:
        weights = torchvision.models.get_model_weights(bare).DEFAULT
        model = torchvision.models.get_model(bare, weights=weights)
    except Exception as error:
        raise cannot_get(name, error) from None
    known = weights.transforms()
    size = known.crop_size[0]
    return model, Preprocessing(size, size / known.resize_size[0], known.mean, known.std)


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
    path, names = Path(source), None
    is_name = len(path.parts) == 1 or path.parts[:-1] in (("timm",), ("torchvision",))
    is_name &= path.suffix not in _FILE_SUFFIXES
    if (is_name or str(path).startswith(SOURCES)) and not path.exists():
        model, preprocessing = load_published(path.as_posix())
        count = count_outputs(model, preprocessing.size)
        size, fraction, mean, std = preprocessing
        described: dict[str, Any] = {"crop_fraction": min(fraction, 1.0), "mean": mean, "std": std}
        options = settle(Config(model=path.as_posix(), image_size=size, **described))
    else:
        file = open_weights(path, Config.TASK)
        state, names = file.state("state_dict", "model"), file.get("classes")
        options = file.options(Config, cfg) or _described_by_timm(file.contents) or Config()
        options = options if file.is_ours else settle(options)
        count = len(names) if names else _classes_in(state, options, path)
        model = build_network(
            options.model, count, options.input_size, architecture=options.architecture
        )
        configure_batch_norm(model, options.bn_momentum, options.bn_eps)
        file.restore(model, state)
        preprocessing = preprocessing_of(options)
    if names is None and count == 1000:
        names = list(imagenet_names())
    return Trained(model.eval(), ModelClasses(names, count), preprocessing, options)


def _described_by_timm(stored: Any) -> Config | None:
    """timm's training checkpoints name their model, and the flags that changed its input."""
    if not (isinstance(stored, dict) and "version" in stored and "arch" in stored):
        return None
    import timm.data

    given = {k: v for k, v in getattr(stored.get("args"), "__dict__", {}).items() if v is not None}
    name = f"timm/{str(stored['arch']).removeprefix('timm/')}"
    known = timm.get_pretrained_cfg(library_of(name)[1]) or timm.models.PretrainedCfg()
    inputs = timm.data.resolve_data_config(given, known.to_dict())
    return Config(
        model=name,
        image_size=inputs["input_size"][-1],
        crop_fraction=min(inputs["crop_pct"], 1.0),
        mean=tuple(inputs["mean"]),
        std=tuple(inputs["std"]),
    )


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
