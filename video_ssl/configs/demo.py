# The demo: a tiny network learns to tell six motions apart, in under two minutes on two cores.
#   ./launch.sh video_ssl
demo = True
backbone = "tiny"
hidden_size, embedding_size, prototypes = 128, 32, 12
long_frames, short_frames, short_clips, stride = 4, 3, 2, 1
crop_size, short_side = 24, (26, 32)
batch_size = 24
epochs = 20
trust = 0.02
warmup_epochs = 1
cache_megabytes = 100
log_every = 20
validate_every = 40
checkpoint_every = 40
