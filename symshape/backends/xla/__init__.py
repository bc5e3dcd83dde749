"""torch_xla's bindings, its gaps, and kernels written with XLA's builder."""
