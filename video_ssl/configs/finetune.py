# The recipe of finetune.py: common settings, not the paper's. We have not run it in full.
#   torchrun --nproc_per_node=8 video_ssl/finetune.py --init last.pt --data UCF --val-data UCF
batch_size = 48
epochs = 100
lr = 0.1
warmup_epochs = 5
weight_decay = 1e-3
blur = 0
