"""The field's data sets, their lists, and stored flow."""
