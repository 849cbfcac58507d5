# Your recipe. As shipped it is a demo: a tiny network on generated pictures of several shapes.
# For the paper's run, change the two lines below to
#
#     base = "configs/imagenet_resnet50.py"
#     data, label_maps = "/path/to/imagenet/train", "/path/to/maps"
#
# Any other option of `train.py --help` can be added, as in `batch_size = 256`.
base = "configs/demo.py"
data = None
