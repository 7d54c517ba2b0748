"""What the configs of one launch mean in a job's terms."""

from dataclasses import dataclass

from ckptlaunch.job.choices import Offload
from ckptlaunch.job.strategies import unsharded_strategy, zero_strategy
from ckptlaunch.libraries.configs.deepspeed_settings import (
    offload_settings,
    offloading,
    precision_switches,
    zero_stage,
)
from ckptlaunch.libraries.configs.fsdp_settings import Fsdp
from ckptlaunch.libraries.configs.launcher import Launcher
from ckptlaunch.libraries.configs.settings import Config, Setting

DEEPSPEEDS_ADAM = "adamw_torch_fused"  # it keeps the same two fp32 moments
EXCHANGE_OPTION = "parallelism_config_cp_comm_strategy"
_LAUNCHER_COUNTS = {"gpus": "num_processes", "nodes": "num_machines"}
_DEEPSPEED_COUNTS = {
    "global_batch": "train_batch_size",
    "micro_batch": "train_micro_batch_size_per_gpu",
    "grad_accum": "gradient_accumulation_steps",
}


@dataclass(frozen=True, kw_only=True)
class Configs:
    """Each property is the setting that decides a job key. One that is not `given` holds the library's default."""

    launcher: Launcher
    fsdp: Fsdp | None  # None where it is not in use, like the next
    deepspeed: Config | None
    script_precision: Setting | None = None  # a Trainer's own switch, where that is on

    @property
    def counts(self) -> dict[str, Setting]:
        """The GPUs, the nodes and the batch, by job key and as they were written."""
        counts = {key: self.launcher.option(name) for key, name in _LAUNCHER_COUNTS.items()}
        if self.deepspeed:
            counts |= {key: self.deepspeed.at(name) for key, name in _DEEPSPEED_COUNTS.items()}
        return counts

    @property
    def strategy(self) -> Setting | None:
        """Holds a Strategy. Whatever shards nothing, or is not modelled, counts as DDP."""
        ddp = unsharded_strategy(one_process=False)
        stage = zero_stage(self.deepspeed) if self.deepspeed else None
        if stage and (zero := zero_strategy(stage.value)):
            return stage.holding(zero)
        if self.fsdp:
            return self.fsdp.sharding.holding(self.fsdp.strategy)
        kind = self.launcher.distributed_type
        if kind == "NO":
            return self.launcher.option("distributed_type").holding(unsharded_strategy(one_process=True))
        if stage:
            return stage.holding(ddp)
        return self.launcher.option("distributed_type").holding(ddp) if kind else None

    @property
    def offload(self) -> Setting | None:
        """Holds an Offload of the weights and the optimizer's state."""
        settings = []
        if self.deepspeed:
            settings.append(_deepspeed_offload(self.deepspeed))
        if self.fsdp:
            is_on = self.fsdp.offload.value
            settings.append(self.fsdp.offload.holding(Offload(optimizer=is_on, params=is_on)))
        return min(settings, key=lambda setting: not setting.given, default=None)

    @property
    def context_parallel(self) -> Setting:
        """Holds how many ranks share each sequence through ring attention."""
        size = self.launcher.option("parallelism_config_cp_size")
        return size.holding(size.positive or 1)

    @property
    def gathers_keys(self) -> Setting:
        """Holds whether ring attention gathers the keys and values of the whole sequence, as it does unless told."""
        exchange = self.launcher.option(EXCHANGE_OPTION)
        return exchange.holding(exchange.choice(("alltoall",)) is None)

    @property
    def compile(self) -> Setting:
        """Holds whether the launcher has the model compiled by torch's own backend."""
        backend = self.launcher.option("dynamo_backend")
        return backend.holding(backend.choice(("inductor",)) is not None)

    @property
    def checkpoint_format(self) -> Setting | None:
        if self.fsdp is None or self.fsdp.version == 1:
            return None
        kind = self.fsdp.state_dict
        return kind.holding("sharded" if kind.value == "SHARDED_STATE_DICT" else "full")

    @property
    def optimizer(self) -> str | None:
        """The Trainer's name for the optimizer that DeepSpeed puts in place of the script's, if it does."""
        if self.deepspeed and self.deepspeed.at("optimizer").value:
            return DEEPSPEEDS_ADAM
        return None

    @property
    def precision(self) -> Setting:
        """Holds the mixed precision, or None if nothing here decides it for the script."""
        if self.script_precision:
            return self.script_precision
        if self.deepspeed and (switches := precision_switches(self.deepspeed, on=True)):
            return switches[0]
        return self.launcher.precision


def _deepspeed_offload(config: Config) -> Setting:
    strategy = zero_strategy(zero_stage(config).value)
    ignores_params = strategy is not None and not strategy.can_offload_params
    offload = Offload(
        optimizer=offloading(config, "optimizer") is not None,
        params=offloading(config, "param") is not None and not ignores_params,
    )
    settings = (*offload_settings(config, "optimizer"), *offload_settings(config, "param"))
    return next((setting for setting in settings if setting.given), settings[0]).holding(offload)
