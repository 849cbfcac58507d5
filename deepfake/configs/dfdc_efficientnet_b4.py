# The second stage on DFDC, with the authors' stronger augmentation. For the first stage, add
# --network backbone --epochs 20 --batch-size 64 --dropout 0.
# We have not run either at full scale.
# Its tensors hold 11.8 GB on each of 4 GPUs, by the count in docs/speed.md.
base = "ffpp_efficientnet_b4.py"
methods = ()
augmentation = "dfdc"
frames_per_video = 30
