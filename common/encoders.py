"""Public image encoders, through timm or open_clip: their names, their input, building them."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UserError, cannot_get, require, suggest
from .logs import log

SOURCES = ("hf-hub:", "local-dir:")
"""Names whose architecture stands in a config.json, and not in timm itself."""
EXAMPLE = "timm/vit_small_patch14_dinov2.lvd142m"


def is_public(name: str) -> bool:
    return name.startswith(("timm/", *SOURCES))


def is_clip(name: str) -> bool:
    return name == "clip" or name.startswith("clip/")


class Description(NamedTuple):
    architecture: str | None
    """As JSON, what builds it without its config.json. None for a name that timm knows itself."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    known: dict[str, Any]
    """All that timm knows of its input."""


def describe(name: str) -> Description:
    """It reads the config.json of a hub's or a folder's model, and no weights."""
    import timm

    architecture = None
    if name.startswith(SOURCES):
        known, kind, arguments = _read_config(name)
        architecture = json.dumps({"of": name, "kind": kind, "arguments": arguments})
    else:
        known = _registered(name)
    known = timm.models.PretrainedCfg().to_dict() | known
    size = known["input_size"][-1]
    if known["fixed_input_size"] and size > 448:
        size = 224  # DINOv2's 518 would cost seven times as much. Every usual patch divides 224.
    return Description(architecture, tuple(known["mean"]), tuple(known["std"]), size, known)


def build_encoder(
    name: str,
    pretrained: bool,
    size: int | None = None,
    architecture: str | None = None,
    **options: Any,
) -> Any:
    """`size` is the images' side. With `architecture`, only the pretrained weights are fetched."""
    import timm

    kind, arguments = name.removeprefix("timm/"), {}
    if architecture or name.startswith(SOURCES):
        stored = json.loads(architecture or describe(name).architecture or "")
        kind, arguments = stored["kind"], stored["arguments"]
    if _registered(kind).get("fixed_input_size") and size:
        options["img_size"] = size
    if pretrained and name.startswith("timm/") and name.endswith(".openai"):
        # The file that open_clip reads too, in place of a second download that is a pickle.
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": "open_clip_model.safetensors"}
    try:
        if pretrained:
            model = timm.create_model(_for_timm(name), True, **options)
        else:  # a stored argument may shape the network, but not name a file to load
            model = timm.create_model(kind, False, checkpoint_path=None, **arguments | options)
    except Exception as error:  # timm and the hub's client raise many kinds
        raise _cannot_get(name, error) from None
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if pretrained and size and isinstance(patch, tuple) and (rest := size % patch[0]):
        log.warning(
            f"{name} reads patches of {patch[0]} pixels, so it never sees the last {rest} rows and "
            f"columns of {size}."
        )
    return model


def open_clip_model(name: str, default: str) -> tuple[Any, Any]:
    """`clip`, `clip/HUB_ID` or `clip/local-dir:FOLDER` in eval mode, and its tokenizer."""
    try:
        import open_clip
    except ImportError:
        raise UserError(f"{name} needs open_clip. Run: pip install open_clip_torch") from None
    place = name.partition("/")[2] or default
    place = place if place.startswith(SOURCES) else f"hf-hub:{place}"
    try:
        model = open_clip.create_model(place, require_pretrained=True)
        return model.eval(), open_clip.get_tokenizer(place)
    except Exception as error:  # open_clip and the hub's client raise many kinds
        offline = "It must be in open_clip's format. Name a copy as clip/local-dir:FOLDER."
        raise cannot_get(place.removeprefix("hf-hub:"), error, offline) from None


def how_to_name(name: str) -> str:
    """Advice for a name that may be another library's, such as facebook/dinov2-small."""
    import timm

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z]+|\d+", text.lower()))

    wanted = words(name)
    shared = {each: len(wanted & words(each)) for each in timm.list_pretrained()}
    nearest = sorted(shared, key=lambda each: (-shared[each], len(each)))[:3]
    example = ", ".join(f"timm/{each}" for each in nearest if shared[each] > 1) or EXAMPLE
    return (
        f"A public encoder goes by timm's name, such as {example}, or as hf-hub:OWNER/REPO or "
        "local-dir:FOLDER in timm's format. https://huggingface.co/timm lists them."
    )


def _for_timm(name: str) -> str:
    return name.removeprefix("timm/").replace("local-dir:~", f"local-dir:{Path.home()}")


def _registered(name: str) -> dict[str, Any]:
    import timm

    bare = name.removeprefix("timm/")
    if not timm.is_model(bare):
        hint = suggest(bare, timm.list_models())
        raise UserError(f"timm has no {bare}.{hint} {how_to_name(bare)}")
    try:
        known = timm.get_pretrained_cfg(bare)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{bare.partition('.')[0]}.*")
        choice = ", ".join(f"timm/{each}" for each in tagged or [bare.partition(".")[0]])
        raise UserError(f"timm has no weights {bare}. Choose from {choice}.") from None
    return known.to_dict() if known else {}


def _read_config(name: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    from timm.models import _hub

    source, _, place = _for_timm(name).partition(":")
    if source == "local-dir":
        require(
            Path(place, "config.json").is_file(),
            f"{name}: there is no {Path(place, 'config.json')}. Name a folder that holds a timm "
            "model's config.json and model.safetensors.",
        )
    read = (
        _hub.load_model_config_from_hf if source == "hf-hub" else _hub.load_model_config_from_path
    )
    try:
        return read(place)
    except KeyError:  # transformers and open_clip write no `architecture`
        raise UserError(f"{name} is in another library's format. {how_to_name(name)}") from None
    except Exception as error:
        raise _cannot_get(name, error) from None


def _cannot_get(name: str, error: Exception) -> UserError:
    copy = "Or copy its config.json and model.safetensors into a folder, and name it as"
    return cannot_get(name, error, f"{copy} local-dir:FOLDER.")
