# Adapt a line reader to a new hand, from a few dozen to a few hundred lines.
#   ./launch.sh htr --cfg finetune --init french --data LINES --val-fraction 0.1
# --init also takes a checkpoint of your own. That file gives the network, its input, the
# optimizer, the augmentation and a quarter of its learning rate. A flag still wins.
base = "small.py"
network_of_init = True
init = "runs/htr/small/checkpoints/last.pt"
steps = 300
lr = 0.005
schedule = "cosine"
warmup_steps = 50
validate_every = 100
checkpoint_every = 100
