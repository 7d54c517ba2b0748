"""Real model code on fake tensors: traces of unknown architectures, and parts of rehearsal. Imports torch."""
