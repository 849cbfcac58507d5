# Another first stage: only the layers up to the textures. We have not run it at full scale.
# Its tensors hold 1.8 GB on each of 4 GPUs, by the count in docs/speed.md.
base = "ffpp_efficientnet_b4_backbone.py"
network = "trunk"
batch_size = 40  # 10 on each of four GPUs
trunk_dropout = 0.25
augmentation = "colour"
