"""What several rules match."""
