"""Every family of the installed transformers that generates, built tiny and compared with an uncached pass."""
