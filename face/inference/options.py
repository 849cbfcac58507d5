"""The options of every script that loads a trained face model."""

from dataclasses import dataclass

from common.inference import Inference
from common.scripts.fast import speed_up
from common.scripts.options import InferenceOptions

from ..formats.onnx_files import OnnxNetwork
from ..metrics import Embedder
from ..options import Colors
from ..weights import Trained


@dataclass(frozen=True, kw_only=True)
class ForeignInput:
    colors: Colors | None = None
    """The colour order that another's file takes. Needed for ONNX; else its publisher's."""
    input_range: tuple[float, float] | None = None
    """What that file takes for black and white. Needed for ONNX, unless --cfg says; else -1 1."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions(ForeignInput, InferenceOptions):
    flip: bool = True
    """Add the embedding of each face's mirror image."""

    def embedder(self, trained: Trained, inference: Inference) -> Embedder:
        if not isinstance(trained.model, OnnxNetwork):
            speed_up(trained.model, self.precision, inference.device)
        return Embedder.of(trained, inference, self.flip)
