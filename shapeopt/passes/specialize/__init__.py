"""Rules that restructure a graph for one target. Unlike lowering, no other rule undoes them."""
