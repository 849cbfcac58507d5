"""Five computer-vision papers, from raw data to prediction. `load` opens a model of any of them."""

# The build makes this file the installed package's __init__.py. It imports torch only when needed.

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.errors import UserError, require

if TYPE_CHECKING:
    from common.scripts.predicting import Predictor

__all__ = ["UserError", "load"]

_TASKS = ("face", "relabel", "htr", "deepfake", "video_ssl")


def load(
    checkpoint: Path | str, device: str = "auto", task: str | None = None, **options: Any
) -> "Predictor":
    """A function from a path, a Pillow image or an array to its row of `predict.py --json`.

    `checkpoint` is a file, a model's name or hf://OWNER/REPO/FILE. Other people's weights do not
    name their `task`, so give it. `options` are those of its predict.py, such as `top=3`.
    """
    task = task or _task_of(Path(checkpoint).expanduser())
    require(task in _TASKS, f"There is no task {task} here. Choose from {', '.join(_TASKS)}.")
    script = importlib.import_module(f"vision_recipes.{task}.predict")
    return script.load_predictor(checkpoint, device, **options)


def _task_of(path: Path) -> str:
    from common.checkpoint import is_ours, locate_weights, read_torch_file

    path = path if path.suffix else locate_weights(path)
    if path.suffix.lower() == ".onnx":  # no other task runs such files
        return "face"
    stored = read_torch_file(path)
    require(is_ours(stored), f'{path} does not name its task. Pass one, as in task="face".')
    return str(stored.get("task")).removesuffix("_finetune")
