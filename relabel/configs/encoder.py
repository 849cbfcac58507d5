# Fine-tune a public encoder on your own classes. --model names another.
#   ./launch.sh relabel --cfg encoder --data IMAGES --val-fraction 0.2
# With few images, or on a laptop, --tune none --lr 0.003 trains only the new last layer.
model = "timm/vit_small_patch14_dinov2.lvd142m"
pretrained = True
mean = std = image_size = None  # the encoder's own
min_area = 0.35
optimizer = "adamw"
lr = 1e-4
layer_decay = 0.75
weight_decay = 0.05
decay_norm_bias = False
batch_size = 48
epochs = 10
warmup_epochs = 1
log_every = 20
