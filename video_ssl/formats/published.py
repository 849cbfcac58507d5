"""torchvision's Kinetics-400 classifiers, by name or as a file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import cannot_get, require
from common.weights import bare_state, rename_keys

from ..options import Config

_AS_TRAINED: dict[str, Any] = {"mode": "rgb", "pooling_grid": 1, "statistics": "kinetics"}
_AS_TRAINED |= {"s3d_form": "torchvision"}
# They learnt from 15 frames a second: every second frame of most videos.
_DESCRIPTIONS = {
    "r2plus1d_18": Config(long_frames=16, short_side=(128, 128), **_AS_TRAINED),
    "s3d": Config(
        backbone="s3d", long_frames=64, crop_size=224, short_side=(256, 256), **_AS_TRAINED
    ),
}
_BODY = "backbones.rgb.body."
_RULES = (
    (r"^stem\.", _BODY + "0."),
    (r"^layer(\d)\.", _BODY + r"\1."),
    (r"^features\.", _BODY),
    (r"^(fc|classifier\.1)\.", "head.1."),
)


def is_name(path: Path) -> bool:
    return path.as_posix().removeprefix("torchvision/") in _DESCRIPTIONS and not path.exists()


def download(path: Path) -> Any:
    try:
        return _weights(path.name).get_state_dict(progress=False, weights_only=True)
    except Exception as error:  # the downloader raises many kinds
        raise cannot_get(f"torchvision's {path.name}", error) from None


def read(stored: Any, path: Path) -> tuple[Config, dict[str, Tensor], list[str]]:
    """The options that describe its network and clips, its weights by our names, its classes."""
    state = bare_state(stored, path, "model", "state_dict")
    is_s3d = "features.0.0.0.weight" in state
    require(
        is_s3d or "layer1.0.conv1.0.3.weight" in state,
        f"{path} is neither a checkpoint of train.py or finetune.py, nor torchvision's "
        f"{' or '.join(_DESCRIPTIONS)}. Give one of those.",
    )
    name, state = "s3d" if is_s3d else "r2plus1d_18", rename_keys(state, _RULES)
    classes = list(_weights(name).meta["categories"])
    if "head.1.weight" not in state:
        return _DESCRIPTIONS[name], state, []
    state["head.1.weight"] = head = state["head.1.weight"].flatten(1)
    numbered = [str(number) for number in range(len(head))]
    return _DESCRIPTIONS[name], state, classes if len(head) == len(classes) else numbered


def _weights(name: str) -> Any:
    from torchvision.models import get_model_weights

    return get_model_weights(name)["KINETICS400_V1"]
