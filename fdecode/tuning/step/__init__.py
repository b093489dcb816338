"""The fast step: record a model's operators for one token, and run them in C++ for any number of tokens."""
