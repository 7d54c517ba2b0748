"""Real model code on tensors with no data: traces of unknown architectures, and parts of rehearsal. Imports torch."""
