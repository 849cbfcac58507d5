# A few hundred to a few thousand transcribed lines, on a laptop.
#   ./launch.sh htr --cfg htr/configs/small.py --data LINES --val-fraction 0.1
height, width = 32, 2048
pad_multiple = 32
stretch_contrast = True
warp = 2
stem_channels = 7
layers = 7
channels = ((0, 32), (2, 64), (4, 128))
pool = (0, 2)
narrow = ()
unfold = ()
batch_size = 8
steps = 3000
lr = 0.02
schedule = "cosine"
warmup_steps = 50
