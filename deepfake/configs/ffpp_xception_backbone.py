# The first stage, and the baseline, on Xception. We have not run it at full scale.
base = "ffpp_efficientnet_b4_backbone.py"
backbone = "xception"
backbone_bn_momentum = None
