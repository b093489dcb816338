"""What `optimize` knows of transformers' layers and decode step."""
