"""Holding a candidate against the original, and saying what that has shown."""
