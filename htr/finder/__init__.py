"""Finding the lines of a bare scan. htr/train_finder.py trains the network."""
