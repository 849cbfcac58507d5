"""What only serves the releases. common/_compat.py explains `MOVED`."""

MOVED = {
    **{n: f"formats.{n}" for n in ("catalogue", "labels", "layouts", "manifest", "published")},
    "selection": "formats.selection",
    **dict.fromkeys(("cpu_layers", "losses"), "_compat.retired"),
    **dict.fromkeys(("model", "freezing", "networks"), "model weights _compat.retired"),
    "preparation": "prepare",
    **dict.fromkeys(("evaluate", "reports"), "evaluate plots"),
    "options": "options _compat.retired",
    "scoring": "metrics",
    **dict.fromkeys(("predict", "verdicts"), "predict verdicts"),
}

# What corrected recipes said before. A run that began with these values keeps them.
FORMER_RECIPES = {
    "dfdc_efficientnet_b4.py": {"frames_per_video": 50},
    "ffpp_efficientnet_b4.py": {"epochs": 50, "backbone_bn_momentum": None},
    "ffpp_efficientnet_b4_backbone.py": {"dropout": 0.5},
    "ffpp_efficientnet_b4_trunk.py": {
        "batch_size": {64, 160},
        "trunk_dropout": 0.0,
        "augmentation": "flip",
    },
    "small.py": {
        **{"steps": 400, "dropout": 0.5, "map_dropout": 0.25, "augmented_weight": 1.0},
        **{"independence_weight": 0.5},
    },
}
