# Your recipe. As shipped it is a demo: a tiny network on generated faces.
# For the paper's run, change the two lines below to
#
#     base = "configs/ffpp_efficientnet_b4.py"
#     data = "/path/to/ffpp_crops"
#
# and start it with --init from the first stage, which that recipe's header shows.
# Any other option of `train.py --help` can be added, as in `batch_size = 120`.
base = "configs/demo.py"
data = None
