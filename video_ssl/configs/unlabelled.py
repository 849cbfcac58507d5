# Thousands of your own videos, without labels, on one GPU. We have not run it.
#   ./launch.sh video_ssl --cfg video_ssl/configs/unlabelled.py --data PREPARED --val-fraction 0.05
# Its tensors hold 7.3 GB on one GPU, by the count in docs/speed.md.
batch_size = 8
prototypes = 300
queue_length, queue_epoch = 960, 10  # it stands in for the paper's large batch
epochs = 200
clip_gap = 16
activation_checkpointing = "blocks"
