"""The command that a user already has, typed or inside a shell script, as pins on a job."""
