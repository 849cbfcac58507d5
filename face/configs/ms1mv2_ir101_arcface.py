# ArcFace on the same schedule, as a baseline. We have not run it at full scale.
# Its tensors hold 4.2 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "ms1mv2_ir101.py"
head = "arcface"
