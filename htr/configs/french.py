# The French reader: many hands, about two hours on one CPU core. experiments/htr_french.py has
# the data. For a large collection of your own, train this from scratch and raise --steps.
base = "quick.py"
stages = (32, 64, 128)
context_channels = 256
context_layers = 5
distort = 0.8
batch_size = 16
steps = 22_000
lr = 0.003
warmup_steps = 200
average_decay = 0.999
validate_every = checkpoint_every = 2000
