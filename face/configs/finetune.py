# Adapt trained weights, ours or published ones, to your own people. The network is the file's.
#   ./launch.sh face --cfg finetune --init backbone.pth --data PEOPLE --val-fraction 0.2
# With few photos, add --freeze norms, or keep the first layers: --freeze stem body.0 body.1
backbone = "auto"
lr = 0.005
batch_size = 64
epochs = 10
schedule = "cosine"
warmup_epochs = 2  # the class centres are new, and their first gradients say little
clip_norm = 5
shift = 0.04
lighting = 0.2
log_every = 20
