"""What only serves the releases. common/_compat.py explains `MOVED`."""

MOVED = {
    **{n: f"formats.{n}" for n in ("catalogue", "flow", "selection", "split_files")},
    **dict.fromkeys(("model", "networks"), "model weights"),
    **dict.fromkeys(("probe", "retrieval"), "metrics"),
    "augmentation": "augmentation _compat.retired",
    "clips": "clips views",
    "evaluation": "evaluate",
    "preparation": "prepare",
    "training_data": "dataset",
    "metrics:MODALITY_PREFIXES": "_compat.retired:MODALITY_PREFIXES",
}

# What corrected recipes said before. A run that began with these values keeps them.
FORMER_RECIPES = {
    "kinetics400.py": {"epochs": 500},
    "small.py": {
        **{"shared_head": True, "short_frames": 4, "short_clips": 4, "stride": 2},
        **{"short_side": [56, 72], "color_jitter": 0.8, "grey": 0.2, "blur": 0.5},
        **{"temperature": 0.1, "epsilon": 0.02, "optimizer": "larc", "lr": None},
        **{"warmup_lr": 0.3, "final_lr": 0.0006},
    },
    "ucf101.py": {
        "precision": "auto",
        "clip_gap": 0,
        "separate_crops": False,
        "loss_scale": 1.0,
        "eval_short_side": None,
    },
    "ucf101_s3d.py": {"eval_short_side": None},
    "unlabelled.py": {"clip_gap": 0},
}
