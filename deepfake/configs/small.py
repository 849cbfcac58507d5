# A few hundred to a few thousand face crops, on a laptop. Nothing is downloaded.
#   ./launch.sh deepfake --cfg deepfake/configs/small.py --data CROPS --val-fraction 0.2
backbone = "tiny"
pretrained = False
frames_per_video = 10
shift = 0.06
batch_size = 24
steps = 400
lr = 3e-3
schedule = "cosine"
warmup_epochs = 1
validate_every = 50
checkpoint_every = 50
