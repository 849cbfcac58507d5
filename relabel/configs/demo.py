# The demo: a tiny network learns shapes from pictures that hold several, with label maps that say
# where each one is. It takes about a minute on two cores.
#   ./launch.sh relabel
demo = True
model = "tiny"
image_size = 32
batch_size = 48
epochs = 10
warmup_epochs = 1
weight_decay = 5e-4
