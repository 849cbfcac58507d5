# Your own videos: the paper's network on a frozen public encoder. It takes minutes on a laptop.
#   ./launch.sh deepfake --cfg deepfake/configs/finetune.py --data CROPS --val-fraction 0.2
# --backbone names another encoder, whose mean, deviation and input size are then used.
# With a GPU and thousands of videos, try --tune norms, or --tune all --layer-decay 0.75 --lr 1e-4.
backbone = "timm/vit_small_patch14_dinov2.lvd142m"
tune = "none"
# The middle of an encoder still knows textures, which its end has learnt to ignore.
feature_layer = attention_layer = last_layer = "auto"
width = 32
dropout = map_dropout = 0.0
independence_weight = 0.05
frames_per_video, frame_stride = 8, 1000  # spread over the whole video
shift = 0.03
batch_size = 12
epochs = 3
lr = 3e-3
weight_decay = 0.05
schedule = "cosine"
warmup_epochs = 0.2
best_metric = "loss"  # on a few videos the AUC is soon 1, and would keep the first epoch
log_every = 12
