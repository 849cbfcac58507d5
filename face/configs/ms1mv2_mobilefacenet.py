# The paper's schedule with a network for phones. We have not run it at full scale.
# Its tensors hold 1.4 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "ms1mv2_ir101.py"
backbone = "mobilefacenet"
