# The paper's pretraining of S3D on UCF101. We have not run it.
base = "ucf101.py"
backbone = "s3d"
pooling_grid = 1
crop_size, short_side = 128, (136, 190)
eval_short_side = 128
