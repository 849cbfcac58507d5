"""Multi-attentional deepfake detection."""
