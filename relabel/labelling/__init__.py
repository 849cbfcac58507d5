"""How prepare.py labels with crops or with folds, and its report on the maps."""
