# Lip reading without labels: the GRID corpus's spoken digits, as 12 frames of 64 × 64 around the
# mouth. One camera and one background. Prepare them with --short-side 64.
#   ./launch.sh video_ssl --cfg video_ssl/configs/grid_digits.py --data PREPARED --val-fraction 0.2
backbone = "tiny"
hidden_size, embedding_size, prototypes = 256, 32, 30
shared_head = False
long_frames, short_clips, stride = 10, 0, 1
crop_size, short_side = 32, (33, 36)  # a larger shift would outweigh the lips' motion
flip = color_jitter = grey = blur = 0
temperature, epsilon, prior_epsilon = 0.2, 0.05, 0.05
optimizer, lr, warmup_lr, final_lr = "adamw", 3e-3, 3e-4, 1e-5
warmup_epochs = 2
batch_size = 48
steps = 400
cache_megabytes = 200
validate_every = 100
checkpoint_every = 100
