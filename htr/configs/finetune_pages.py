# Adapt the shipped reader to a new hand, from a few scans with a NAME.txt beside each.
#   ./launch.sh htr --cfg finetune_pages --data SCANS
base = "pages.py"
init = "latin"
grow_every = 1
batch_size = 1
steps = 100
lr = 0.001
freeze = ("norms",)  # one page is no batch to take statistics from
warmup_steps = 10
average_decay = 0.9
validate_every = checkpoint_every = 50
