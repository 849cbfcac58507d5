"""OrigamiNet: handwritten pages and lines to text."""

from common import OldPlaces

# Where released modules and names have gone. Their old imports keep working.
_OLD_PLACES = OldPlaces(
    __name__,
    {
        "alto": "formats.alto",
        "attribution": "plots",
        "averaging": "_retired",
        "cropping": "formats.cropping",
        "cropping.Source": "_retired.Source",
        "cropping.find_layouts": "formats.cropping.find_xml_files",
        "cropping.match_images": "_retired.match_images",
        "documents": "formats.documents",
        "drawing": "rendering",
        "iam": "formats.iam",
        "layers": "_retired",
        "origami": "model",
        "origami.GateBlock": "_retired.GateBlock",
        "origami.Separable": "_retired.Separable",
        "origami.Stem": "_retired.Stem",
        "origami.Transition": "_retired.Transition",
        "page_xml": "formats.page_xml",
        "preparation": "prepare",
        "preparation.SampleWriter": "_retired.SampleWriter",
        "published": "formats.published",
        "room": "dataset",
        "samples": "formats.samples",
        "scans": "formats.scans",
        "stock_layers": "_retired",
        "training_data": "train",
        "transcription": "predict",
        "transcription.Job": "_retired.Job",
        "transcription.find_jobs": "_retired.find_jobs",
        "transcripts": "formats.transcripts",
        "transcripts.refuse_right_to_left": "_retired.refuse_right_to_left",
        "xml_files": "formats.xml_files",
    },
)
__getattr__ = _OLD_PLACES.module
