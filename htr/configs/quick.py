# Transcribed lines, in minutes on a laptop: a plain residual network, trained with Muon.
#   ./launch.sh htr --cfg quick --data LINES --val-fraction 0.1
# For the Latin script, start from the shipped reader instead: see finetune.py.
encoder = "residual"
network_of_init = True
height, width = 32, 2048
pad_multiple = 32
stretch_contrast = True
unfold = ()
warp = 0
distort = 0.3
dropout = 0.05
batch_size = 8
steps = 1700
optimizer = "muon"
lr = 0.005
weight_decay = 0.05
decay_norm_bias = False
clip_norm = 100
schedule = "linear"
warmup_steps = 50
average_decay = 0.98
