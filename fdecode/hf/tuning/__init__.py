"""What `optimize` knows of transformers' layers."""
