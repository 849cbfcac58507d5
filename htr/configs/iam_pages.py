# The OrigamiNet paper on IAM's paragraphs.
#   ./launch.sh htr --cfg htr/configs/iam_pages.py --data iam/train --val-data iam/val
# The number of steps is our choice. We have not run this recipe at full scale.
# Its tensors hold 6.8 GB on each of 8 GPUs, by the count in docs/speed.md.
height, width = 750, 750
channels = ((0, 128), (2, 256), (4, 512), (11, 256))
pool = (0, 2, 4)
narrow = (6, 8)
unfold = ((10, 450, 15), (11, 1100, 8))
warp = 125
batch_size = 8
lr = 0.01
steps = 300_000
precision = "fp32"  # in bf16, its first gradients have a cosine of 0.3 with these
