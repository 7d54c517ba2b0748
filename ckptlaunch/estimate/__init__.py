"""From a fully chosen Job, a ModelShape and a Machine to memory by phase and step time.

Pure, except that a traced architecture's shape may run its trace.
"""
