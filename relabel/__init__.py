"""ReLabel: training a classifier on the labels that lie under each crop."""
