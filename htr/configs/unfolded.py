# The paper's unfolding on the residual encoder, for passages of three lines. It starts from a
# model of quick.py, and trains on pages that it composes from lines.
#   ./launch.sh htr --cfg unfolded --init runs/htr/quick/checkpoints/last.pt --data LINES
base = "quick.py"
network_of_init = False
height, width, pad_multiple = 112, 672, None
layers = 6
unfold = ((0, 22, 168), (2, 56, 84), (3, 168, 28), (4, 504, 8))
page_lines = 3
grow_every = 500
batch_size = 4
steps = 5000
lr = 0.006
validate_every = checkpoint_every = 500
