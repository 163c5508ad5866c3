"""Names in folders and bytes in files, for reading and writing alike."""
