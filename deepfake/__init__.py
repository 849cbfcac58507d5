"""Multi-attentional deepfake detection."""

from common import OldPlaces

# Where released modules and names have gone. Their old imports keep working.
_OLD_PLACES = OldPlaces(
    __name__,
    {
        "catalogue": "formats.catalogue",
        "cpu_layers": "_retired",
        "freezing": "model",
        "labels": "formats.labels",
        "layouts": "formats.layouts",
        "losses": "_retired",
        "manifest": "formats.manifest",
        "networks": "model",
        "preparation": "prepare",
        "published": "formats.published",
        "reports": "evaluate",
        "scoring": "metrics",
        "selection": "formats.selection",
        "verdicts": "predict",
    },
)
__getattr__ = _OLD_PLACES.module
