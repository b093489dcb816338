"""The drop-in for transformers' `generate`: its options, translated into steps."""
