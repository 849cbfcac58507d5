# The second stage on Xception. Start it with --init from a run of ffpp_xception_backbone.py.
# We have not run it at full scale.
# Its tensors hold 9.4 GB on each of 4 GPUs, by the count in docs/speed.md.
base = "ffpp_efficientnet_b4.py"
backbone = "xception"
feature_layer = "b1"
backbone_bn_momentum = None
