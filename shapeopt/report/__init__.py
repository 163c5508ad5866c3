"""What a run found, as plain data and in each written form."""
