# The paper's pretraining of R(2+1)D-18 on UCF101: 10 videos on each of 64 GPUs. We have not run it.
#   ./launch.sh video_ssl --cfg video_ssl/configs/ucf101.py --data PREPARED
# The rest is in the defaults. On fewer GPUs, lower batch_size (the rate follows) and add a queue.
# Its tensors hold 16.3 GB on each of 64 GPUs, by the count in docs/speed.md.
clip_gap = 16
separate_crops = True
loss_scale = 0.5
eval_short_side = 112
keep_every = 100
precision = "fp32"  # the authors report a loss of accuracy in half precision
activation_checkpointing = "blocks"
