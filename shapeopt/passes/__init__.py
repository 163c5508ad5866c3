"""The rewrite rules, one family a file."""
