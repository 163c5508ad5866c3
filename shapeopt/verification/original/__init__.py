"""Getting the original to run, on feeds that exercise it."""
