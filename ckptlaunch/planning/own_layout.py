"""Describe a script that uses neither an Accelerator nor a Trainer. No launcher can change its layout."""

from typing import TYPE_CHECKING, Any, NoReturn

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.job.strategies import strategy_named, unsharded_strategy
from ckptlaunch.libraries.trainer_table import ARGUMENTS, readable_job_keys
from ckptlaunch.planning.draft import Draft
from ckptlaunch.planning.request import Request

if TYPE_CHECKING:
    from ckptlaunch.libraries.own_parallelism import OwnParallelism
    from ckptlaunch.libraries.script import Script

_NOTHING_SWITCHED_ON = {"offload": (), "sync_each_batch": False}
_THE_WAY_OUT = "or have the script train through an Accelerator or a Trainer"


def take_own_layout(draft: Draft, request: Request) -> None:
    """Pins the layout that the script has by itself, and refuses whatever else is asked for."""
    if draft.origins["trainer"] is Origin.DEFAULT:
        draft.set("trainer", "custom", draft.origins["uses_accelerate"])
    script = None if request.stored_is_final else request.script
    own = script.own_parallelism if script else None
    if script is None or own is None:  # the job alone says so, and its own keys describe the layout
        for key, value in {**_NOTHING_SWITCHED_ON, "activation_checkpointing": "none"}.items():
            draft.default(key, value, Origin.SCRIPT_DEFAULT)
        return
    if own.spawns:
        raise InputError(
            f"{own.shown_by} to start its own processes, so every rank would start them again. "
            "Run it with python, or have it take its rank from RANK and LOCAL_RANK."
        )
    layout = _OwnLayout(draft, own)
    if own.strategies:
        layout.take_strategy(request.observed.get("strategy"))
    else:
        layout.take_one_process()
    for key, value in _NOTHING_SWITCHED_ON.items():
        layout.take(key, value)
    layout.take_checkpointing(script, request.observed.get("activation_checkpointing"))
    for key in ("micro_batch", "grad_accum"):
        has_a_flag = not script.flags.keys().isdisjoint(ARGUMENTS[key].names)
        if key in request.observed and not has_a_flag:
            layout.take(key, request.observed[key])
    if "autocast" not in script.names and not own.may_shard:
        layout.take("mixed_precision", "no")


class _OwnLayout:
    def __init__(self, draft: Draft, own: "OwnParallelism") -> None:
        self.draft = draft
        self.own = own

    def take(self, key: str, value: Any) -> None:
        if self._is_asked_for(key) and self.draft[key] != value:
            self._refuse(key, f"its {key} is {spelled(value)}")
        self.draft.set(key, value, Origin.SCRIPT)

    def take_one_process(self) -> None:
        self.take("gpus", 1)
        self.take("nodes", 1)
        self.take("strategy", unsharded_strategy(one_process=True).name)
        self._take_backend()

    def take_strategy(self, observed: str | None) -> None:
        """Where neither the source nor a rehearsal has decided, the job may name one, which the ranks then check."""
        possible = [observed] if observed else [strategy.name for strategy in self.own.strategies]
        if self.own.fsdp_version:
            self.take("fsdp_version", self.own.fsdp_version)
        if len(possible) == 1:
            self.take("strategy", possible[0])
        elif not self._is_asked_for("strategy"):
            backend = self.draft["backend"]
            of_the_backend = [name for name in possible if strategy_named(name).backend == backend]
            assumed = (of_the_backend or possible)[0]
            self.draft.set("strategy", assumed, Origin.SCRIPT_DEFAULT)
            self.draft.notes.append(
                f"strategy: the script may use {' or '.join(possible)}, and {assumed} is assumed. "
                "--strategy names another."
            )
        elif self.draft["strategy"] not in possible:
            self._refuse("strategy", f"its strategy is {' or '.join(possible)}")
        self._take_backend()

    def take_checkpointing(self, script: "Script", observed: Any) -> None:
        key = "activation_checkpointing"
        if observed or (observed := readable_job_keys(script.settings).get(key)):
            self.take(key, observed)
        elif self.own.always_checkpoints:
            self.take(key, "full")
        elif not any("checkpointing" in name or name == "checkpoint" for name in script.names):
            self.take(key, "none")
        elif not self._is_asked_for(key):
            self.draft.set(key, "none", Origin.SCRIPT_DEFAULT)

    def _take_backend(self) -> None:
        strategy = strategy_named(self.draft["strategy"])
        if self.draft["backend"] not in (None, strategy.backend):
            self._refuse("backend", f"its strategy is {strategy.name}")

    def _is_asked_for(self, key: str) -> bool:
        """What was only worked out for a preset or a stored plan gives way to the script."""
        origin = self.draft.origins.get(key)
        return self.draft[key] is not None and bool(
            origin and origin.is_demand and not origin.yields_to_script
        )

    def _refuse(self, key: str, as_it_is: str) -> NoReturn:
        raise InputError(
            f"{key} {spelled(self.draft[key])} cannot reach this script: {self.own.shown_by}, and {as_it_is}. "
            f"Leave out {flag(key)}, {_THE_WAY_OUT}."
        )
