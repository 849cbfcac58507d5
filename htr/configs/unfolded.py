# The paper's unfolding on the residual encoder, for passages of three lines. It starts from a
# model of quick.py, and trains on pages that it composes from lines.
#   ./launch.sh htr --cfg unfolded --init runs/htr/quick/checkpoints/last.pt --data LINES
# It takes an hour on one core in bf16. pages.py learns faster and better: see docs/results.md.
base = "quick.py"
network_of_init = False
height, width, pad_multiple = 112, 672, None
freeze = ("body", "context")
dropout = distort = weight_decay = 0
layers = 6
unfold = ((2, 44, 84), (3, 132, 42), (4, 440, 14))
page_lines = 3
grow_every = 700
batch_size = 4
steps = 7000
validate_every = checkpoint_every = 1000
