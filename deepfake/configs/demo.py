# The demo: a tiny network learns to spot altered drawings, in about two minutes on two cores.
#   ./launch.sh deepfake
demo = True
backbone = "tiny"
pretrained = False
image_size = 64
frames_per_video = 6
batch_size = 24
epochs = 8
lr = 3e-3
schedule = "cosine"
warmup_epochs = 0.5
log_every = 20
