"""The GPU table, and what this machine has."""
