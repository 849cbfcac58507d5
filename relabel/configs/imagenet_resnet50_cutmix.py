# ReLabel and CutMix. We have not run it in full.
# Its tensors hold 6.6 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "imagenet_resnet50.py"
cutmix = 1.0
optimizer = "adamp"
lr = 2e-3
weight_decay = 1e-2
