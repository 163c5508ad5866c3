"""The `shapeopt` command."""
