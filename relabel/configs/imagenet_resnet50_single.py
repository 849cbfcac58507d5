# The baseline with single labels, for which the paper reports 77.5% top-1. We give it ReLabel's
# settings, and have not run it in full.
base = "imagenet_resnet50.py"
targets = "single"
