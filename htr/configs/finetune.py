# Adapt a line reader to a new hand, from a few dozen to a few hundred lines.
#   ./launch.sh htr --cfg finetune --data LINES --val-fraction 0.1
# --init takes french or a checkpoint of your own too. It gives the network, its input, the
# optimizer, the augmentation and a quarter of its learning rate. A flag still wins.
base = "small.py"
network_of_init = True
init = "latin"
steps = 300
lr = 0.005
schedule = "cosine"
warmup_steps = 50
validate_every = 100
checkpoint_every = 100
