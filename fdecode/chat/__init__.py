"""All that knows chat templates. Nothing here names a model: a format is found by rendering probes."""
