"""OrigamiNet: handwritten pages and lines to text."""
