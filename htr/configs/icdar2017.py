# The paper on ICDAR 2017's full pages.
#   ./launch.sh htr --cfg htr/configs/icdar2017.py --data icdar/train --val-fraction 0.02
# The authors' figure is for multiplier = 1.8. We have not run it at full scale.
# Its tensors hold 5.2 GB on each of 8 GPUs, by the count in docs/speed.md.
base = "iam_pages.py"
height, width = 1400, 1000
colour = True
normalization = "NFKD"
# The authors delete these 58 rare symbols from the transcripts, which changes the CER.
delete_characters = (
    "\u0009\u0023\u0024\u002a\u002b\u003e\u005b\u005d\u007c\u007e\u00a3\u00a7\u00ac\u00ad\u00b0"
    "\u00b7\u00e6\u00f8\u0152\u0153\u0303\u0338\u0393\u0396\u03a4\u03b1\u03b5\u03b7\u03b9\u03ba"
    "\u03bb\u03bc\u03bd\u03be\u03bf\u03c0\u03c1\u03c4\u03c7\u03c8\u03c9\u0406\u2012\u2014\u2020"
    "\u2021\u2030\u2039\u203a\u20a4\u2114\u2206\u2207\u222b\u25a1\u2640\u2642\u2713"
)
pool = (0, 2)
narrow = (4, 6, 8)
unfold = ((10, 3500, 31), (11, 7200, 15))
activation_checkpointing = "blocks"
