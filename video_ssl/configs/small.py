# A few hundred to a few thousand videos, on a laptop.
#   ./launch.sh video_ssl --cfg video_ssl/configs/small.py --data PREPARED --val-fraction 0.2
backbone = "tiny"
hidden_size, embedding_size, prototypes = 256, 64, 24
long_frames, short_frames = 8, 4
crop_size, short_side = 48, (56, 72)
batch_size = 24
steps = 1000
trust = 0.02
warmup_epochs = 2
validate_every = 200
checkpoint_every = 100
