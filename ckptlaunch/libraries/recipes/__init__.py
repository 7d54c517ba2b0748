"""The recipes of other frameworks, read into the Trainer's arguments with each framework's own defaults."""
