"""Rules that restructure the graph."""
