"""Facts about the training libraries, by version, and readers of their files and arguments."""
