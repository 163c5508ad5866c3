"""Contrib operators that would hide a pattern from `lower`."""
