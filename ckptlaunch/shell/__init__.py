"""Read a shell script without running it: which programs it would start, with what words and variables."""
