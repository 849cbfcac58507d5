# The first stage, and the baseline, on Xception. We have not run it at full scale.
# Its tensors hold 2.6 GB on each of 4 GPUs, by the count in docs/speed.md.
base = "ffpp_efficientnet_b4_backbone.py"
backbone = "xception"
backbone_bn_momentum = None
