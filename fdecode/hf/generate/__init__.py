"""The objects of transformers' `generate`: configs, processors, criteria and outputs."""
