"""The chores that every task shares. Each module works alone; `run.Run` ties them together."""
