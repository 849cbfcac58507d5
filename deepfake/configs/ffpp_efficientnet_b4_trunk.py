# Another first stage: only the layers up to the textures. We have not run it at full scale.
base = "ffpp_efficientnet_b4_backbone.py"
network = "trunk"
batch_size = 40  # 10 on each of four GPUs
trunk_dropout = 0.25
augmentation = "colour"
