"""The options of each launcher, by what becomes of them. A test holds these tables to the real parsers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ckptlaunch.libraries import accelerate_keys
from ckptlaunch.libraries.name_lists import name_list


@dataclass(frozen=True, kw_only=True)
class LauncherTable:
    """Options are named with underscores. One that is in none of the four groups is unknown."""

    name: str
    read: tuple[str, ...] = ()  # these become pins
    meeting: Mapping[str, str] = field(default_factory=dict)  # these become the options of `run` on the right
    replaced: tuple[str, ...] = ()  # logs, restarts and the like, which `run` sees to in its own way
    unsupported: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()  # those of all the groups that take no value
    aliases: Mapping[str, str] = field(default_factory=dict)  # a single letter takes a single dash
    abbreviates: bool = False  # the start of a name is enough
    rank_flag: str | None = None  # by which it tells the script its local rank

    @property
    def options(self) -> tuple[str, ...]:
        return (*self.read, *self.meeting, *self.replaced, *self.unsupported)

    def option_spelled(self, spelling: str) -> str | None:
        name = spelling.lstrip("-").replace("-", "_")
        name = self.aliases.get(name, name)
        if name in self.options:
            return name
        longer = [option for option in self.options if option.startswith(name)]
        return longer[0] if self.abbreviates and spelling.startswith("--") and len(longer) == 1 else None


PYTHON = LauncherTable(name="python")

_MEETING = {"node_rank": "node_rank", "master_addr": "main_address", "master_port": "main_port"}
TORCHRUN = LauncherTable(
    name="torchrun",
    read=name_list("nnodes nproc_per_node module"),
    meeting={**_MEETING, "rdzv_endpoint": "endpoint"},
    replaced=name_list(
        """rdzv_backend rdzv_id rdzv_conf standalone max_restarts monitor_interval start_method event_log_handler
        role run_path log_dir redirects tee local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters
        local_addr logs_specs numa_binding signals_to_handle shutdown_timeout"""
    ),
    unsupported=name_list("no_python virtual_local_rank"),
    switches=name_list("standalone module no_python run_path virtual_local_rank"),
    aliases={"m": "module", "r": "redirects", "t": "tee"},
    abbreviates=True,
)
OLD_TORCH_LAUNCHER = replace(
    TORCHRUN,
    name="torch.distributed.launch",
    read=(*TORCHRUN.read, "use_env"),
    switches=(*TORCHRUN.switches, "use_env"),
    rank_flag="local_rank",
)

_ACCELERATE_MEETING = {
    "machine_rank": "node_rank",
    "main_process_ip": "main_address",
    "main_process_port": "main_port",
}
_ACCELERATE_REPLACED = name_list(
    """quiet num_cpu_threads_per_process enable_cpu_affinity same_network tee log_dir role rdzv_backend rdzv_conf
    max_restarts monitor_interval debug main_training_function mpirun_hostfile deepspeed_hostfile
    deepspeed_multinode_launcher"""
)
_ACCELERATE_UNSUPPORTED = name_list(
    """tpu use_megatron_lm no_python tpu_use_cluster tpu_use_sudo vm env downcast_bf16 aws_access_key_id
    aws_secret_access_key deepspeed_exclusion_filter deepspeed_inclusion_filter"""
)
ACCELERATE = LauncherTable(
    name="accelerate launch",
    read=tuple(
        name
        for name in accelerate_keys.FLAGS
        if name not in (*_ACCELERATE_MEETING, *_ACCELERATE_REPLACED, *_ACCELERATE_UNSUPPORTED)
    ),
    meeting=_ACCELERATE_MEETING,
    replaced=_ACCELERATE_REPLACED,
    unsupported=_ACCELERATE_UNSUPPORTED,
    switches=name_list(
        """quiet cpu multi_gpu tpu enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic
        dynamo_use_regional_compilation use_deepspeed use_fsdp use_parallelism_config use_megatron_lm
        same_network module no_python tpu_use_cluster tpu_use_sudo downcast_bf16 debug"""
    ),
    aliases={
        "q": "quiet",
        "t": "tee",
        "m": "module",
        **dict.fromkeys(("tpu_cluster", "no_tpu_cluster"), "tpu_use_cluster"),
    },
)

DEEPSPEED = LauncherTable(
    name="deepspeed",
    read=name_list("hostfile include exclude num_nodes num_gpus module no_local_rank"),
    meeting=_MEETING,
    replaced=name_list(
        """launcher launcher_args no_ssh no_ssh_check force_multi save_pid enable_each_rank_log ssh_port
        bind_cores_to_rank bind_core_list log_level quiet"""
    ),
    unsupported=name_list("no_python autotuning venv_script"),
    switches=name_list(
        "module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank quiet"
    ),
    aliases={"H": "hostfile", "i": "include", "e": "exclude", "q": "quiet", "num_accelerators": "num_gpus"},
    abbreviates=True,
    rank_flag="local_rank",
)

# `python -m` with one of these modules is that launcher.
MODULES = {
    "torch.distributed.run": TORCHRUN,
    "torch.distributed.launch": OLD_TORCH_LAUNCHER,
    "accelerate.commands.launch": ACCELERATE,
    "deepspeed.launcher.runner": DEEPSPEED,
}
PROGRAMS = {"torchrun": TORCHRUN, "accelerate-launch": ACCELERATE, "deepspeed": DEEPSPEED, "ds": DEEPSPEED}

# `trl` gives its launcher the options that the training script does not know. These are the script's as well.
ALSO_OF_TRL_SCRIPTS = name_list("gradient_accumulation_steps debug env")
TRL_CONFIG_OPTION = "accelerate_config"
# The interpreter's options that a variable can stand for, with its value where the option takes none.
PYTHON_VARIABLES = {
    "u": ("PYTHONUNBUFFERED", "1"),
    "B": ("PYTHONDONTWRITEBYTECODE", "1"),
    "s": ("PYTHONNOUSERSITE", "1"),
    "O": ("PYTHONOPTIMIZE", "1"),
    "OO": ("PYTHONOPTIMIZE", "2"),
    "W": ("PYTHONWARNINGS", None),
}
