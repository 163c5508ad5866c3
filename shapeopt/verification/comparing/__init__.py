"""Which tensors are compared, in which parts, and how closely."""
