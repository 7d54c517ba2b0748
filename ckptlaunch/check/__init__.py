"""Existing configs, turned into findings."""
