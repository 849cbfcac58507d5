"""How `Run` works inside: resuming, the run folder, reporting. No task imports it."""
