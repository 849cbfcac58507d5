"""The options that evaluate.py, predict.py and export.py start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from ..cluster import DeviceName
from ..errors import require
from ..options import PrecisionName, check_options
from .outputs import Output, check_outputs


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """What every task's evaluate.py and predict.py take."""

    OUTPUTS: ClassVar[dict[str, Output]] = {"json": "file", "plots": "folder"}
    """The options that name where results go. They are checked before any work."""

    checkpoint: Path
    """Ours or the authors' weights: a file, hf://OWNER/REPO/FILE, or a name in trained/."""
    cfg: Path | None = None
    """A recipe that describes the authors' weights. Our checkpoints describe themselves."""
    json: Path | None = None
    """Write the results to this file."""
    skip_unreadable: bool = False
    """Leave out the files that cannot be used, and name them, instead of stopping."""
    batch_size: PositiveInt = 64
    """Samples in one pass, on each rank."""
    workers: NonNegativeInt | None = None
    """Loader processes for each rank. By default its spare cores."""
    device: DeviceName = "auto"
    """Where to compute. auto takes a GPU if there is one."""
    precision: PrecisionName = "auto"
    """auto is bf16 where the device has it and the network gains; else fp16 on a GPU, or fp32."""
    anyway: bool = False
    """Go on although the input looks wrong, where a message has offered that."""

    def __post_init__(self) -> None:
        check_options(self)
        check_outputs(self, self.OUTPUTS)


@dataclass(frozen=True, kw_only=True)
class PreparingOptions:
    """What every task's prepare.py takes. Each adds `data` and `out`."""

    remove_missing: bool = False
    """Confirm that many sources, or a whole folder, are gone for good, and remove their files."""
    precision: PrecisionName = "auto"
    """Of a teacher, as in predict.py. Finding faces and computing flow are always in float32."""
    anyway: bool = False
    """Go on although the input looks wrong, where a message has offered that."""

    def __post_init__(self) -> None:
        check_options(self)
        check_outputs(self, {"out": "folder"})


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a trained network as ONNX or safetensors, with its preprocessing in the metadata."""

    checkpoint: Path
    """One of our checkpoints, or the authors' weights: a file, or hf://OWNER/REPO/FILE."""
    out: Path
    """NAME.onnx, which takes batches of any size, or NAME.safetensors."""
    cfg: Path | None = None
    """A recipe that describes the authors' weights. Our checkpoints describe themselves."""
    anyway: bool = False
    """Go on although the input looks wrong, where a message has offered that."""

    def __post_init__(self) -> None:
        require(
            self.out.suffix.lower() in (".onnx", ".safetensors"),
            f"--out {self.out} names no format. End it with .onnx or .safetensors.",
        )
        require(
            self.out.resolve() != self.checkpoint.resolve(),
            f"--out {self.out} is the checkpoint itself. Choose another name.",
        )
        check_outputs(self, {"out": "file"})
