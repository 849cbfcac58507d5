# Your recipe. As shipped it is a demo: a tiny network on generated faces.
# For the paper's run, change the two lines below to
#
#     base = "configs/ms1mv2_ir101.py"
#     data = "/path/to/faces_emore"
#
# Any other option of `train.py --help` can be added, as in `batch_size = 256`.
base = "configs/demo.py"
data = None
