"""A batch norm as part of the convolution or dense layer before it, in plain JAX."""
