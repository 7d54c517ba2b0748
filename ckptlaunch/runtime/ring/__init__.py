"""Context parallelism: the ranks of a group share each sequence, through accelerate's ring attention."""
