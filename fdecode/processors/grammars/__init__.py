"""Structured output: keep only the tokens that can continue a grammar. llguidance does the parsing."""
