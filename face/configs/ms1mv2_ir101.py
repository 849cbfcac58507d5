# The CurricularFace paper: IR-101 on MS1MV2. These are also the options' defaults.
#   ./launch.sh face --cfg face/configs/ms1mv2_ir101.py --data faces_emore \
#       --val-data faces_emore/{lfw,cfp_fp,agedb_30}.bin
# We have not run this recipe at full scale.
# Its tensors hold 4.3 GB on each of 8 GPUs, by the count in docs/speed.md.
backbone = "ir_101"
head = "curricularface"
epochs = 24
milestones = (10, 18, 22)
batch_size = 512
lr = 0.1
