# A few hundred to a few thousand images, on a laptop: fine-tune a pretrained ResNet-18.
#   ./launch.sh relabel --cfg relabel/configs/small.py --data IMAGES --label-maps MAPS \
#       --val-fraction 0.2
model = "timm/resnet18.a1_in1k"
pretrained = True
image_size = 160
optimizer = "adamw"
lr = 1e-3
weight_decay = 0.05
batch_size = 24
steps = 300
warmup_epochs = 1
log_every = 20
validate_every = 100
checkpoint_every = 100
