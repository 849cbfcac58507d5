# The paper's schedule for two million people, with Partial FC. It is a starting point of ours,
# not a paper's recipe, and we have not run it at full scale.
# Its tensors hold 5.3 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "ms1mv2_ir101.py"
sample_rate = 0.1
