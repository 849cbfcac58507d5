# Fine-tune a teacher on your own classes; prepare.py then takes its checkpoint as --teacher.
#   ./launch.sh relabel --cfg relabel/configs/teacher.py --data IMAGES --val-fraction 0.1
# To find wrong labels, train one for each --fold instead: see reference.md.
# A stronger --model gives better maps. Choose one that ends in average pooling.
model = "timm/resnet50.a1_in1k"
pretrained = True
targets = "single"
min_area = 0.35  # large crops, which seldom miss the labelled object
optimizer = "adamw"
lr = 5e-4
weight_decay = 0.05
batch_size = 48
epochs = 20
warmup_epochs = 1
