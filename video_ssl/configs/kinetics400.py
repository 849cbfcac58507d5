# UCF101's recipe on Kinetics-400, some of whose videos are always broken. We have not run it.
# Its tensors hold 16.3 GB on each of 64 GPUs, by the count in docs/speed.md.
base = "ucf101.py"
skip_unreadable = True
keep_every = 10
epochs = 200
