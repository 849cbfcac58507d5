"""CurricularFace and ArcFace: face recognition."""

from common import OldPlaces

# Where released modules and names have gone. Their old imports keep working.
_OLD_PLACES = OldPlaces(
    __name__,
    {
        "bin_file": "formats.bin_file",
        "evaluation_sets": "formats.evaluation_sets",
        "faces": "formats.faces",
        "ijb": "formats.ijb",
        "iresnet": "backbones",
        "matching": "predict",
        "pairs": "formats.pairs",
        "photos": "alignment",
        "preparation": "prepare",
        "preparation.copy_pair_lists": "_retired.copy_pair_lists",
        "preparation.write_crops": "_retired.write_crops",
        "published": "formats.published",
        "recordio": "formats.recordio",
        "verification": "metrics",
    },
)
__getattr__ = _OLD_PLACES.module
