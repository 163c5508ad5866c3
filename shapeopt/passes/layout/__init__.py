"""Rules that remove data movement between computations."""
