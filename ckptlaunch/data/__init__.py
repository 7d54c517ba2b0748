"""A data set's lengths, and what follows from them for a job: cuts, padding, packing, tokens and time."""
