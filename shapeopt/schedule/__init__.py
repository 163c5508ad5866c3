"""Kernels, their order, the bytes that they move and the memory that they hold."""
