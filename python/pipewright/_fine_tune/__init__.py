"""`pipewright train` for a causal language model of `transformers`."""
