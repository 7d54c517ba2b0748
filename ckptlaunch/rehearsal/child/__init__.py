"""The child process of a rehearsal: a user's script on tensors that have no data. Imports torch."""
