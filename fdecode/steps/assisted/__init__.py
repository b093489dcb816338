"""Assisted decoding: draft cheaply, verify in one call, and keep only what plain decoding would have chosen."""
