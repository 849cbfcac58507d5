# Your own videos: the paper's network on CLIP. It takes 40 minutes on one core.
#   ./launch.sh deepfake --cfg deepfake/configs/finetune.py --data CROPS --val-fraction 0.2
# --backbone names another encoder. options.py has this one's layers and size.
# --tune none takes half the time. With a GPU, try --tune all --layer-decay 0.75 --lr 1e-4.
backbone = "timm/vit_base_patch16_clip_quickgelu_224.openai"
tune = "norms"
# The middle of an encoder still knows textures, which its end has learnt to ignore.
last_layer = "auto"
width = 32
dropout = map_dropout = augmented_weight = 0.0
independence_weight = 0.05
frames_per_video, frame_stride = 8, 1000  # spread over the whole video
shift, zoom, degrade = 0.03, 0.25, 0.3
batch_size = 24
steps = 360
lr = 2e-3
weight_decay = 0.05
schedule = "cosine"
warmup_epochs = 0.02
best_metric = "loss"  # on a few videos the AUC is soon 1, and would keep the first validation
validate_every = checkpoint_every = 120
log_every = 20
