# The paper's first stage, and its baseline: a plain EfficientNet-B4 on FaceForensics++ c23.
#   ./launch.sh deepfake --cfg deepfake/configs/ffpp_efficientnet_b4_backbone.py \
#       --data ffpp_crops --val-data ffpp_crops
# The batch is 16 images on each of four GPUs. We have not run this recipe at full scale.
# Its tensors hold 5.5 GB on each of 4 GPUs, by the count in docs/speed.md.
base = "ffpp_efficientnet_b4.py"
network = "backbone"
epochs = 20
batch_size = 64
dropout = 0.0
