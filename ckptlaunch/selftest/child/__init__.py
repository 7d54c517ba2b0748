"""What the processes of a selftest run. Each reads its task from its working directory, and reports there."""
