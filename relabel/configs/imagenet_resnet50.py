# The paper's ResNet-50 with ReLabel. We have not run it in full.
#   ./launch.sh relabel --cfg relabel/configs/imagenet_resnet50.py \
#       --data imagenet/train --val-data imagenet/val --label-maps maps
# Its tensors hold 6.5 GB on each of 8 GPUs, by the count in docs/speed.md.
model = "resnet50"
targets = "relabel"
optimizer = "sgd"
lr = 0.1
weight_decay = 1e-4
batch_size = 1024
epochs = 300
