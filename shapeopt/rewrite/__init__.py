"""The rewrite driver, and what it weighs and records."""
