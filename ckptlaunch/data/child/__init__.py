"""The process that reads a data set. Only it imports datasets and transformers."""
