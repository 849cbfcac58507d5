"""What evaluate.py and predict.py need, and training does not."""
