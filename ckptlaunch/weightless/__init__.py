"""Real model code on fake tensors: the oracle of the estimator, and rehearsal. Imports torch."""
