"""What only serves the releases. common/_compat.py explains `MOVED`."""

MOVED = {
    **{n: f"formats.{n}" for n in ("classes", "label_files", "label_maps", "packing")},
    **dict.fromkeys(("model", "networks"), "model weights dataset"),
    "augment": "augmentation",
    "map_sources": "prepare _compat.retired",
    "prediction": "predict",
    "train": "train dataset weights",
}
