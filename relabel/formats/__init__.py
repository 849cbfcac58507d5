"""The field's label files and class names, and stored label maps."""
