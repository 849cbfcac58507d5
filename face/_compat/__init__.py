"""What only serves the releases. common/_compat.py explains `MOVED`."""

MOVED = {
    **{
        n: f"formats.{n}"
        for n in ("bin_file", "evaluation_sets", "faces", "ijb", "pairs", "published")
    },
    "recordio": "formats.recordio",
    **dict.fromkeys(("alignment", "photos"), "alignment photos"),
    **dict.fromkeys(("backbones", "iresnet"), "backbones model"),
    **dict.fromkeys(("blockwise", "sharded_head"), "_compat.retired"),
    "dataset": "dataset formats.people",
    "finetuning": "weights _compat.retired",
    "heads": "heads _compat.retired",
    "matching": "predict",
    "model": "model weights embedding _compat.retired",
    "preparation": "prepare _compat.retired",
    "train": "train dataset",
    "verification": "metrics",
}
