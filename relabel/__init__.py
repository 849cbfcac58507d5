"""ReLabel: training a classifier on the labels that lie under each crop."""

from common import OldPlaces

# Where released modules and names have gone. Their old imports keep working.
_OLD_PLACES = OldPlaces(
    __name__,
    {
        "augment": "augmentation",
        "classes": "formats.classes",
        "label_files": "formats.label_files",
        "label_maps": "formats.label_maps",
        "map_sources": "prepare",
        "map_sources.Labeller": "_retired.Labeller",
        "map_sources.SquareReader": "_retired.SquareReader",
        "map_sources.Squares": "_retired.Squares",
        "networks": "model",
        "packing": "formats.packing",
        "prediction": "predict",
    },
)
__getattr__ = _OLD_PLACES.module
