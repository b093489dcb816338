"""The KV cache, and the caches of users' own models."""
