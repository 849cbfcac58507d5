"""Characters, their direction and words, and the way from a network's output to a text."""
