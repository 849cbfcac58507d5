# The baseline with single labels. We give it ReLabel's settings, and have not run it in full.
# Its tensors hold 6.5 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "imagenet_resnet50.py"
targets = "single"
