"""GOCA: self-supervised video learning."""

from common import OldPlaces

# Where released modules and names have gone. Their old imports keep working.
_OLD_PLACES = OldPlaces(
    __name__,
    {
        "catalogue": "formats.catalogue",
        "evaluation": "evaluate",
        "flow": "formats.flow",
        "networks": "model",
        "preparation": "prepare",
        "probe": "metrics",
        "retrieval": "metrics",
        "selection": "formats.selection",
        "split_files": "formats.split_files",
        "training_data": "dataset",
    },
)
__getattr__ = _OLD_PLACES.module
