# The baseline with single labels, for which the paper reports 77.5% top-1. We give it ReLabel's
# settings, and have not run it in full.
# Its tensors hold 6.5 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "imagenet_resnet50.py"
targets = "single"
