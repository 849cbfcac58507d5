# The paper's line reader on IAM.
#   ./launch.sh htr --cfg htr/configs/iam_lines.py --data iam_lines/train --val-data iam_lines/val
# We have not run this recipe at full scale.
# Its tensors hold 2.0 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "iam_pages.py"
height, width = 32, 600
channels = ((0, 128), (2, 256), (4, 512), (6, 1024))
multiplier = 2.0
pool = (0, 2)
narrow = ()
unfold = ()
warp = 16
lr = 0.02
