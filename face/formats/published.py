"""Other people's weights: their key names, and the network that those describe."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from common.errors import require
from common.weights import bare_state, rename_keys

from ..backbones import ADAFACE_UNITS, IRESNET_UNITS, RESNET_UNITS
from ..model import IR_UNITS
from ..options import Colors

_IR = (
    (r"^input_layer\.0", "stem.conv"),
    (r"^input_layer\.1", "stem.norm"),
    (r"^input_layer\.2", "stem.prelu"),
    (r"shortcut_layer\.0", "shortcut.conv"),
    (r"shortcut_layer\.1", "shortcut.norm"),
    (r"res_layer\.0", "branch.norm1"),
    (r"res_layer\.1", "branch.conv1"),
    (r"res_layer\.2", "branch.prelu"),
    (r"res_layer\.3", "branch.conv2"),
    (r"res_layer\.4", "branch.norm2"),
    (r"res_layer\.5\.fc1", "branch.excite.reduce"),
    (r"res_layer\.5\.fc2", "branch.excite.expand"),
    (r"^output_layer\.0", "output.norm"),
    (r"^output_layer\.3", "output.linear"),
    (r"^output_layer\.4", "output.embedding_norm"),
)
# AdaFace's units have one more BN, which moves the later layers up by one.
_ADAFACE = (
    (r"res_layer\.2", "branch.inner_norm"),
    (r"res_layer\.([345])", lambda match: f"res_layer.{int(match[1]) - 1}"),
    *_IR,
)
_RESNET = (
    (r"^(?=conv1|bn1|layer)", "body."),
    (r"^bn_o1", "output.norm"),
    (r"^fc", "output.linear"),
    (r"^bn_o2", "output.embedding_norm"),
)
_MOBILE_BOTTLENECKS = [
    name
    for stage, count in ((3, 4), (4, 6), (5, 2))
    for name in (f"conv_{stage - 1}{stage}", *(f"conv_{stage}.model.{n}" for n in range(count)))
]
_MOBILE = (
    *((rf"^{name}\.", f"body.{number}.") for number, name in enumerate(_MOBILE_BOTTLENECKS)),
    (r"(?<=\d)\.conv\.(?=conv|bn|prelu)", ".expand."),
    (r"\.conv_dw\.", ".depthwise."),
    (r"^conv1", "stem"),
    (r"^conv2_dw", "depthwise"),
    (r"^conv_6_sep", "widen"),
    (r"^output_layer\.conv_6_dw", "output.pool"),
    (r"^output_layer\.bn", "output.embedding_norm"),
    (r"^output_layer", "output"),
    (r"\.bn\.", ".norm."),
)
# AdaFace's, beside its head; CVLface's model.pt; and CVLface's files on the hub.
_PREFIXES = ("model.", "net.", "model.net.")
# A key that only one family has, and that family's renaming.
_FAMILIES = {"input_layer.0.weight": _IR, "bn_o1.weight": _RESNET, "conv1.conv.weight": _MOBILE}


def _bare(stored: Any, path: Path) -> tuple[dict[str, Tensor], str]:
    """The backbone's own keys, and the prefix that they had."""
    require(
        not (isinstance(stored, Mapping) and "HEAD" in stored),
        f"{path} is the authors' head file. Give their backbone file, and this as --init-head.",
    )
    state = bare_state(stored, path, "state_dict", "state_dict_backbone", "model")
    prefix = next((p for p in _PREFIXES if f"{p}input_layer.0.weight" in state), "")
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}, prefix


def _has_adafaces_units(state: Mapping[str, Tensor]) -> bool:
    return "body.0.res_layer.2.running_mean" in state and "input_layer.0.weight" in state


def usual_colors(stored: Any, path: Path) -> Colors:
    """AdaFace's own files learnt from BGR. CVLface's copies of those networks did not."""
    state, prefix = _bare(stored, path)
    return "bgr" if _has_adafaces_units(state) and not prefix.endswith("net.") else "rgb"


def backbone_state(stored: Any, path: Path, colors: Colors) -> dict[str, Tensor]:
    """A bare state dict under our key names, whether it had the authors' or ours. It takes RGB."""
    state = _bare(stored, path)[0]
    rules = next((rules for key, rules in _FAMILIES.items() if key in state), ())
    state = rename_keys(state, _ADAFACE if _has_adafaces_units(state) else rules)
    if colors == "bgr":  # its first kernels are reversed
        state |= {k: v.flip(1) for k, v in state.items() if v.ndim == 4 and v.shape[1] == 3}
    return state


def recognise_backbone(stored: Any, path: Path) -> tuple[str, int]:
    """The backbone's name and embedding size."""
    state = backbone_state(stored, path, "rgb")
    if "features.running_mean" in state and "fc.weight" in state:
        units = sum(key.endswith(".bn3.weight") for key in state)
        depths = [depth for depth, each in IRESNET_UNITS.items() if sum(each) == units]
        require(depths, f"{path} holds an iResNet of {units} units. Use r18, 34, 50, 100 or 200.")
        return f"iresnet_{depths[0]}", len(state["fc.weight"])
    ir_units = sum(key.endswith("branch.conv1.weight") for key in state)
    resnet_units = sum(key.endswith("conv3.weight") for key in state)
    family = "ir_se" if "body.0.branch.excite.reduce.weight" in state else "ir"
    family = "adaface_ir" if "body.0.branch.inner_norm.weight" in state else family
    known = ADAFACE_UNITS if family == "adaface_ir" else IR_UNITS
    names = [f"{family}_{depth}" for depth, units in known.items() if sum(units) == ir_units]
    names += [f"resnet_{n}" for n, units in RESNET_UNITS.items() if sum(units) == resnet_units]
    if "widen.conv.weight" in state:
        names.append("mobilefacenet")
    if ir_units == 4:
        names.append("tiny")
    require(
        names and "output.linear.weight" in state,
        f"{path} holds none of the face backbones. Give one of our face checkpoints, "
        "or the weights of CurricularFace's or AdaFace's authors, CVLface's IR networks, "
        "or InsightFace's iResNet.",
    )
    return names[0], len(state["output.linear.weight"])


def head_state(stored: Any, path: Path) -> dict[str, Tensor]:
    """The authors' head under our key names. Their kernel has a column for each class."""
    state = bare_state(stored, path, "HEAD", "state_dict")
    if "head.kernel" in state:  # AdaFace's
        means = {n: state[f"head.batch_{n}"] for n in ("mean", "std") if f"head.batch_{n}" in state}
        margin = {f"margin.{name}": value.reshape(()) for name, value in means.items()}
        return {"centres": state["head.kernel"].T, **margin}
    require(
        "kernel" in state, f"{path} holds no head. Give the authors' head file, or one of ours."
    )
    return {"centres": state["kernel"].T} | ({"margin.t": state["t"]} if "t" in state else {})
