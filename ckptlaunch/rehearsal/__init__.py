"""Run a user's script without weights. `child` is the process that runs it, and alone imports torch."""
