"""Other people's weights: the authors' key names, and timm's."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.weights import bare_state, rename_keys

from ..model import Backbone, EncoderBackbone

Rules = Iterable[tuple[str, Any]]

_HEAD: Rules = (
    (r"^attentions\.conv_extract", "attention.conv1"),
    (r"^attentions\.bn", "attention.norm"),
    (r"^attentions", "attention"),
    (r"^texture_enhance\.conv_extract", "texture.extract"),
    (r"^texture_enhance\.conv0", "texture.first"),
    *((rf"^texture_enhance\.bn{n + 1}", f"texture.dense.{n}.0") for n in range(3)),
    *((rf"^texture_enhance\.conv{n + 1}", f"texture.dense.{n}.2") for n in range(3)),
    (r"^texture_enhance\.bn4", "texture.merge.0"),
    (r"^texture_enhance\.conv_last", "texture.merge.2"),
    (r"^texture_enhance\.bn_last", "texture.norm"),
    (r"^projection_local", "project_texture"),
    (r"^project_final", "project_global.1"),
    (r"^ensemble_classifier_fc", "classifier"),
    (r"^auxiliary_loss\.feature_centers", "independence.centres"),
    (r"^auxiliary_loss\.alpha", "independence.alpha"),
)
# The options decide these.
_CONSTANTS = ("attentions.mask", "auxiliary_loss.inner_margin")

_XCEPTION = (
    (r"^(?=(conv|bn)[12]\.)", "backbone.b0."),
    (r"^(?=(conv|bn)[34]\.)", "backbone.final."),
    (r"^block(?=\d)", "backbone.b"),
    (r"^(last_linear|fc)\.", "plain_classifier."),
)
_TIMM_EFFICIENTNET = (
    (r"^conv_stem", "backbone.b0.conv"),
    (r"^bn1", "backbone.b0.bn"),
    (r"^blocks\.(\d)", lambda match: f"backbone.b{int(match[1]) + 1}"),
    (r"^conv_head", "backbone.final.conv"),
    (r"^bn2", "backbone.final.bn"),
    (r"^(backbone.*\.bn\d?)\.", r"\1.norm."),
    (r"^classifier(?=\.[a-z])", "plain_classifier"),
)
_FIRST_STAGE = {"_bn1": "bn1", "_project_conv": "conv_pw", "_bn2": "bn2"}
_LATER_STAGES = {
    **{"_expand_conv": "conv_pw", "_bn0": "bn1", "_bn1": "bn2"},
    **{"_project_conv": "conv_pwl", "_bn2": "bn3"},
}
_EVERY_STAGE = {
    "_depthwise_conv": "conv_dw",
    "_se_reduce": "se.conv_reduce",
    "_se_expand": "se.conv_expand",
}
_ENDS = {
    **{"_conv_stem": "conv_stem", "_bn0": "bn1"},
    **{"_conv_head": "conv_head", "_bn1": "bn2", "_fc": "classifier"},
}


def our_state(stored: Any, backbone: Backbone | EncoderBackbone, path: Path) -> dict[str, Tensor]:
    """A bare state dict under our key names, whether it had the authors', timm's or ours."""
    state = bare_state(stored, path, "state_dict", "model")
    if any(key.startswith("backbone.") for key in state):
        return state
    if isinstance(backbone, EncoderBackbone):
        return {f"backbone.timm.{key}": value for key, value in state.items()}
    state = {key.removeprefix("net."): v for key, v in state.items() if key not in _CONSTANTS}
    if "_conv_stem.weight" in state:
        state = _to_timm(state, backbone)
    state = rename_keys(state, _TIMM_EFFICIENTNET if "conv_stem.weight" in state else _XCEPTION)
    return rename_keys(state, _HEAD)


def _to_timm(state: Mapping[str, Tensor], backbone: Backbone) -> dict[str, Tensor]:
    """The authors number an EfficientNet's blocks straight through, and timm by stage."""
    stages = [stage for name, stage in backbone.items() if name not in ("b0", "final")]
    blocks = [(n, name) for n, stage in enumerate(stages) for name, _ in stage.named_children()]

    def rename(key: str) -> str:
        first, *rest = key.split(".")
        if first == "_blocks" and int(rest[0]) < len(blocks):
            stage, block = blocks[int(rest[0])]
            layers = _EVERY_STAGE | (_LATER_STAGES if stage else _FIRST_STAGE)
            return f"blocks.{stage}.{block}.{layers.get(rest[1], rest[1])}.{rest[-1]}"
        return ".".join([_ENDS.get(first, first), *rest])

    return {rename(key): value for key, value in state.items()}
