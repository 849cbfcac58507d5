"""GOCA: self-supervised video learning."""
