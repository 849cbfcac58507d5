# A few hundred to a few thousand aligned photos, on a laptop.
#   ./launch.sh face --cfg face/configs/small.py --data PEOPLE --val-fraction 0.2
backbone = "mobilefacenet"
batch_size = 24
epochs = 15
schedule = "cosine"
warmup_epochs = 3
shift = 0.08
lighting = 0.3
log_every = 20
