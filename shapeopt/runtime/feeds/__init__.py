"""Inputs that a model accepts, and on which a wrong rewrite would show."""
