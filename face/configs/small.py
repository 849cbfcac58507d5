# A few hundred to a few thousand aligned photos, on a laptop.
#   ./launch.sh face --cfg face/configs/small.py --data PEOPLE --val-fraction 0.2
backbone = "tiny"
embedding_size = 128
scale = 32
batch_size = 48
steps = 600
schedule = "cosine"
warmup_epochs = 5
shift = 0.08
lighting = 0.3
validate_every = 100
checkpoint_every = 100
