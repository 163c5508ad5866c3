"""From a file or a proto to a checked model."""
