# A vision transformer with AdamW. It is a starting point of ours, not a paper's recipe, and we have
# not run it at full scale.
#   ./launch.sh face --cfg ms1mv2_vit_s --data faces_emore --val-data faces_emore/lfw.bin
# Its tensors hold 7.1 GB on each of 8 GPUs, by the count in docs/speed.md.
backbone = "timm/vit_small_patch8_224"  # at 112 pixels: 14 × 14 patches
drop_path = 0.1
head = "adaface"
optimizer = "adamw"
lr = 0.001
weight_decay = 0.1
decay_norm_bias = False
clip_norm = 5
batch_size = 1024
epochs = 40
schedule = "cosine"
warmup_epochs = 4
