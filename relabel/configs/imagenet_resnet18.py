# ResNet-18 with ReLabel, for which the paper reports 72.5% top-1. We give it ResNet-50's settings,
# and have not run it in full.
base = "imagenet_resnet50.py"
model = "resnet18"
