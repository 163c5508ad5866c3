"""Everything that runs a model: sessions, generated inputs, comparison and timing."""
