# The paper's schedule with a network for phones. We have not run it at full scale.
base = "ms1mv2_ir101.py"
backbone = "mobilefacenet"
