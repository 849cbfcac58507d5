"""What preparing, evaluating, predicting and exporting share. Training imports none of it."""
