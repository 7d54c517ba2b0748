"""The port on which the nodes of a run meet, where the user names none."""

DEFAULT_PORT = 29500  # torch's own

# SLURM jobs may share a node, so each takes its port from its id. All lie below the range that the kernel hands out.
_FIRST_JOB_PORT = 20000
_JOB_PORTS = 10000

SLURM_PORT_IN_BASH = f"$(({_FIRST_JOB_PORT} + SLURM_JOB_ID % {_JOB_PORTS}))"


def slurm_port(job_id: int) -> int:
    return _FIRST_JOB_PORT + job_id % _JOB_PORTS
