"""From a fully chosen Job, a ModelShape and a Machine to memory by phase and step time. Pure."""
