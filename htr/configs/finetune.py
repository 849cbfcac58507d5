# Adapt a line reader to a new hand, from a few dozen to a few hundred lines.
#   ./launch.sh htr --cfg htr/configs/finetune.py --init MODEL.pt --data LINES --val-fraction 0.1
# `base` must be the recipe that made the weights, so that the networks are alike.
base = "small.py"
init = "runs/htr/small/checkpoints/last.pt"
steps = 600
lr = 0.005
schedule = "cosine"
warmup_steps = 50
validate_every = 100
checkpoint_every = 100
