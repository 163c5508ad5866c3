"""Changes to a proto, made before it is lifted or after it is exported."""
