"""Rules that make a graph plainer."""
