"""All that knows transformers. It is loaded on first use."""
