# The AdaFace paper: IR-101, with its augmentation and schedule. We have not run it at full scale.
# Its tensors hold 4.8 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "ms1mv2_ir101.py"
backbone = "adaface_ir_101"
head = "adaface"
epochs = 26
milestones = (12, 20, 24)
