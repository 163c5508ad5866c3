"""When a rewrite may round differently from the model."""
