# The demo: a tiny network learns to tell generated faces apart, in about two minutes on two cores.
#   ./launch.sh face
demo = True
backbone = "tiny"
embedding_size = 128
scale = 32
batch_size = 48
epochs = 8
schedule = "cosine"
warmup_epochs = 1
log_every = 25
