"""The alphabet, and the way from a network's output to a text."""
