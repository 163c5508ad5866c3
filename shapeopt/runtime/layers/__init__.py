"""Where a model's time goes, by its own nodes, and how much of it this machine needs."""
