"""Rules that raise what a model spells out."""
