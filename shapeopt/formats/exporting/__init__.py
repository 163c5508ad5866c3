"""From a lowered graph back to a proto."""
