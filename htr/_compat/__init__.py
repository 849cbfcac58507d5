"""What only serves the releases. common/_compat.py explains `MOVED`."""

MOVED = {
    **{n: f"formats.{n}" for n in ("alto", "documents", "iam", "page_xml", "published")},
    **{n: f"formats.{n}" for n in ("cropping", "samples", "scans", "xml_files")},
    **dict.fromkeys(("averaging", "layers", "stock_layers"), "_compat.retired"),
    **dict.fromkeys(("train", "training_data"), "train dataset"),
    "attribution": "plots",
    "drawing": "rendering",
    "model": "model weights predict",
    "options": "options reading_options",
    "origami": "model weights",
    "predict": "predict transcriber",
    "preparation": "prepare _compat.retired",
    "reader": "reader dataset",
    "room": "dataset",
    "transcription": "predict transcriber",
    "transcripts": "formats.transcripts _compat.retired",
    "cropping:Source": "_compat.retired:Source",
    **{f"origami:{n}": f"_compat.retired:{n}" for n in ("GateBlock", "Separable", "Stem")},
    "origami:Transition": "_compat.retired:Transition",
    **{f"transcription:{n}": f"_compat.retired:{n}" for n in ("Job", "find_jobs")},
    "cropping:find_layouts": "formats.cropping:find_xml_files",
    "cropping:match_images": "_compat.retired:match_images",
}

# What corrected recipes said before. A run that began with these values keeps them.
FORMER_RECIPES = {
    "finetune.py": {"steps": 600, "network_of_init": False},
    "iam_pages.py": {"precision": "auto"},
    "icdar2017.py": {"normalization": "NFC", "delete_characters": ""},
}
