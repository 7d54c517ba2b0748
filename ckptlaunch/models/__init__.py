"""A size, catalogue name, hub id or folder, turned into a ModelShape."""
