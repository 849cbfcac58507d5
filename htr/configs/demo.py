# The demo: a tiny network learns to read pages of three lines, in about three minutes on two cores.
#   ./launch.sh htr
demo = True
height, width = 48, 64
warp = 0
stem_channels = 3
layers = 8
channels = ((0, 24), (1, 48), (3, 64))
pool = (0, 1)
narrow = (3,)
unfold = ((5, 24, 6), (6, 48, 3))
batch_size = 24
steps = 800
lr = 0.02
schedule = "cosine"
warmup_steps = 20
validate_every = 100
checkpoint_every = 100
