# A few hundred to a few thousand face crops, on a laptop. Nothing is downloaded.
#   ./launch.sh deepfake --cfg deepfake/configs/small.py --data CROPS --val-fraction 0.2
backbone = "tiny"
pretrained = False
frames_per_video = 10
shift = 0.06
batch_size = 24
steps = 900
# A tiny network needs these to find a self-blend's faint marks. AGDA's blur even looks like one.
dropout = map_dropout = augmented_weight = 0.0
independence_weight = 0.05
lr = 3e-3
schedule = "cosine"
warmup_epochs = 1
validate_every = 100
checkpoint_every = 100
