"""From a model to its files, without harm to any other model."""
