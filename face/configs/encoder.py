# Fine-tune a public encoder that has never been trained on faces. --backbone names another.
#   ./launch.sh face --cfg encoder --data PEOPLE --val-fraction 0.2
# A published face model is a far better start, if you have one: see finetune.py.
backbone = "timm/vit_small_patch14_dinov2.lvd142m"
pretrained = True
mean = std = None  # the encoder's own
optimizer = "adamw"
lr = 2e-4
layer_decay = 0.75
weight_decay = 0.05
decay_norm_bias = False
batch_size = 48
epochs = 10
schedule = "cosine"
warmup_epochs = 2
clip_norm = 5
shift = 0.04
lighting = 0.2
log_every = 20
