"""What the assignment works on: the prototypes, and the queue of earlier embeddings."""
