# ReLabel with the parts of today's recipes, at values that are usual with timm.
# It is not the paper's, and we have not run it in full.
# Its tensors hold 6.7 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "imagenet_resnet50.py"
model = "timm/resnet50"
optimizer = "adamw"
lr = 2e-3
weight_decay = 0.05
decay_norm_bias = False
ema = 0.9998
drop_path = 0.05
rand_augment = 7
color_jitter = 0.0
erase = 0.25
mixup = 0.1
cutmix = 1.0
