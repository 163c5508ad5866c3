"""Rules that pick the fastest spelling."""
