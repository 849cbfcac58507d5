# A few hundred to a few thousand videos, on a laptop.
#   ./launch.sh video_ssl --cfg video_ssl/configs/small.py --data PREPARED --val-fraction 0.2
# It is made for footage from one camera, where gentle augmentation prevents a collapse.
backbone = "tiny"
hidden_size, embedding_size, prototypes = 256, 64, 24
shared_head = False
long_frames, short_frames, short_clips, stride = 8, 6, 2, 1
crop_size, short_side = 48, (50, 56)
color_jitter = grey = blur = 0
temperature, epsilon = 0.2, 0.05
optimizer, lr, warmup_lr, final_lr = "adamw", 3e-3, 3e-4, 1e-5
trust = 0.02  # for --optimizer larc
warmup_epochs = 2
batch_size = 24
steps = 1000
cache_megabytes = 500
validate_every = 200
checkpoint_every = 100
