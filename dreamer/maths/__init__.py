"""Tensors in, tensors out: distributions, two-hot coding, returns and optimisers."""
