# The recipe of toy.py.
data = "points"
