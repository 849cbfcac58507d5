# The recipe of train_finder.py, for your own pages: it goes on from the shipped finder.
#   python htr/train_finder.py --data EXPORT --val-fraction 0.2
init = "finder"
steps = 500
lr = 0.002
