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
        "networks": "model",
        "packing": "formats.packing",
        "prediction": "predict",
    },
)
__getattr__ = _OLD_PLACES.module
