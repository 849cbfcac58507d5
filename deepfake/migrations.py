"""Brings what earlier releases stored up to date. No other file of this task asks for its age."""

from typing import Any

CORRECTED_RECIPES: dict[str, dict[str, Any]] = {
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
"""What the recipes in configs/ said before. A run that began with these values keeps them."""
