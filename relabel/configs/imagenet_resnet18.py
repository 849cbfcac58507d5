# ResNet-18 with ReLabel, for which the paper reports 72.5% top-1. We give it ResNet-50's settings,
# and have not run it in full.
# Its tensors hold 2.0 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "imagenet_resnet50.py"
model = "resnet18"
