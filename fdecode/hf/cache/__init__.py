"""Our immutable KV cache, behind transformers' cache interface."""
