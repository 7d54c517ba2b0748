"""Start Python processes by forking one that has already imported the training libraries.

A launch is five processes, and importing torch and transformers in each takes far longer than training a tiny
model. So `subprocess.Popen` is made to fork where it would have started a new Python:

    pytest ─ ckptlaunch run ─ guardian ─ launcher ─ ranks

`warm_process.py` holds the libraries, and forks the first of these for pytest. That one forks its own children,
and so on. Each is a real child of the process that asked for it, and imports ckptlaunch afresh. Signals, exit
codes and orphans therefore behave as they do for a user.

What a fork cannot show is the order in which libraries are imported, and the interpreter's shutdown. Tests marked
`cold` start every process from nothing, and `pytest --cold` does that for all tests.
"""
