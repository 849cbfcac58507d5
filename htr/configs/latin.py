# The shipped reader of the Latin script, which goes on from the French one.
# experiments/htr_latin.py has the data.
base = "french.py"
network_of_init = False
init = "french"
keep_alphabet = False
steps = 7000
lr = 0.0025
