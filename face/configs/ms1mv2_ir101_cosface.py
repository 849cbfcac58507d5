# CosFace on the same schedule, as a baseline. We have not run it at full scale.
base = "ms1mv2_ir101.py"
head = "cosface"
