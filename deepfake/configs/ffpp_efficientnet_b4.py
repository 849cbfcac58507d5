# The paper's second stage: the full network on EfficientNet-B4, on FaceForensics++ c23.
#   ./launch.sh deepfake --cfg deepfake/configs/ffpp_efficientnet_b4.py \
#       --data ffpp_crops --val-data ffpp_crops \
#       --init runs/deepfake/ffpp_efficientnet_b4_backbone/checkpoints/last.pt
# The batch is 15 images on each of four GPUs. We have not run this recipe at full scale.
# Its tensors hold 11.8 GB on each of 4 GPUs, by the count in docs/speed.md.
backbone = "efficientnet_b4"
feature_layer = "b2"
attention_layer = "b5"
methods = ("Deepfakes", "Face2Face", "FaceSwap", "NeuralTextures")
backbone_bn_momentum = 0.01
epochs = 30  # the authors count to 50, and start from the first stage's 20
batch_size = 60
