# Self-blended images at their paper's size: a plain EfficientNet-B4, on FaceForensics++'s real
# videos alone. Its authors train with SAM and with masks from landmarks, which we lack.
# We have not run this recipe.
#   ./launch.sh deepfake --cfg deepfake/configs/ffpp_self_blend.py --data ffpp_crops \
#       --val-data ffpp_crops
# Add --network full --augmented-weight 0 for the multi-attentional network.
# Its tensors hold 2.8 GB on each of 4 GPUs, by the count in docs/speed.md.
base = "ffpp_efficientnet_b4_backbone.py"
self_blend = real_only = True
frames_per_video, frame_stride = 8, 1000  # spread over the whole video
shift = 0.05
epochs = 100
batch_size = 32
optimizer, lr, weight_decay = "sgd", 1e-3, 0.0
schedule = "cosine"
