# Your recipe. As shipped it is a demo: a tiny network on generated pages of three lines.
# For the paper's run, change the two lines below to
#
#     base = "configs/iam_pages.py"
#     data = "/path/to/iam_pages/train"
#
# Any other option of `train.py --help` can be added, as in `accumulate = 8`.
base = "configs/demo.py"
data = None
