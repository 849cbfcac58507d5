# A page model that joins rows. It trains on lines, on transcribed pages, or on both.
#   ./launch.sh htr --cfg pages --data LINES --val-fraction 0.1
# From lines it takes about 20 minutes on one core. --init starts it from a line model.
# For a few scans and their texts, see finetune_pages.py.
base = "quick.py"
join_rows = True
page_lines = 3
grow_every = 1000
batch_size = 4
steps = 2600
validate_every = checkpoint_every = 400
