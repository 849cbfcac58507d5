# The paper on ICDAR 2017's full pages.
#   ./launch.sh htr --cfg htr/configs/icdar2017.py --data icdar/train --val-fraction 0.02
# The authors report a CER of 6.80% with multiplier = 1.8. We have not run it at full scale.
# They also delete 58 rare symbols from the transcripts. For a CER that compares with theirs, name
# those as delete_characters.
base = "iam_pages.py"
height, width = 1400, 1000
colour = True
normalization = "NFKD"
pool = (0, 2)
narrow = (4, 6, 8)
unfold = ((10, 3500, 31), (11, 7200, 15))
activation_checkpointing = "blocks"
