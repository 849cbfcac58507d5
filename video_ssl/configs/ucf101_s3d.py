# The paper's pretraining of S3D on UCF101. We have not run it.
# Its tensors hold 12.4 GB on each of 64 GPUs, by the count in docs/speed.md.
base = "ucf101.py"
backbone = "s3d"
pooling_grid = 1
crop_size, short_side = 128, (136, 190)
eval_short_side = 128
