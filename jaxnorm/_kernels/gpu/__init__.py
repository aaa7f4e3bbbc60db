"""How an operation on one GPU is shared between the kernels and XLA."""
