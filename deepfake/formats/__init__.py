"""The field's data sets and files, and other people's weights."""
