# Your recipe. As shipped it is a demo: a tiny network on generated videos.
# With your own data, configs/small.py takes the demo's place.
# For the paper's run, change the two lines below to
#
#     base = "configs/ucf101.py"
#     data = "/path/to/prepared_ucf101"
#
# Any other option of `train.py --help` can be added, as in `batch_size = 80`.
base = "configs/demo.py"
data = None
