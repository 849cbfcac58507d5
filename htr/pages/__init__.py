"""The input of page models: pages composed from lines, and scans brought to one scale."""
