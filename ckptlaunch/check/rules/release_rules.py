"""Releases, and pairs of releases, that are known to fail. Each range was read from the libraries' wheels."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.check.rules.resume_rules import resumes
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.versions import is_between
from ckptlaunch.planning.rules.job_rule import Severity

_PASSES = "gradient_accumulation_steps"


class _KnownFault(NamedTuple):
    releases: Mapping[str, tuple[str, str | None]]  # of each library, the first with it and the first without
    trigger: Callable[[Launch], Setting | None]
    outcome: str
    fix: str
    severity: Severity | None = None


def _accumulation(launch: Launch) -> Setting | None:
    in_deepspeed = [launch.deepspeed.at(_PASSES)] if launch.deepspeed else []
    return next(
        (each for each in (launch.argument(_PASSES), *in_deepspeed) if (each.positive or 1) > 1), None
    )


def _trainer_accumulates(launch: Launch) -> Setting | None:
    return _accumulation(launch) if launch.trainer != "custom" else None


def _accumulates_shards(launch: Launch) -> Setting | None:
    accelerate_steps_in = launch.knows_release("accelerate") and is_between(
        launch.versions["accelerate"], "1.9"
    )
    return _accumulation(launch) if launch.stage in (2, 3) and not accelerate_steps_in else None


def _trainer_accumulates_shards(launch: Launch) -> Setting | None:
    return _accumulates_shards(launch) if launch.trainer != "custom" else None


def _loop_accumulates_shards(launch: Launch) -> Setting | None:
    return _accumulates_shards(launch) if launch.trainer == "custom" else None


def _trainer_syncs_ranks(launch: Launch) -> Setting | None:
    return launch.strategy_setting if launch.trainer != "custom" and launch.is_ddp else None


def _automatic_prefetch(launch: Launch) -> Setting | None:
    if launch.deepspeed_file is None or launch.trainer == "custom":
        return None
    setting = launch.deepspeed_file.at("zero_optimization", "stage3_prefetch_bucket_size")
    return setting if setting.value == "auto" and launch.stage == 3 else None


_NO_SYNC = "accumulating under ZeRO-2 or ZeRO-3 enters no_sync, which DeepSpeed refuses at the first step"
_KNOWN_FAULTS = (
    _KnownFault(
        {"deepspeed": ("0.16", None), "transformers": ("0", "4.47.1")},
        _trainer_accumulates_shards,
        _NO_SYNC,
        "Use transformers 4.47.1 or later, or deepspeed 0.15.4.",
    ),
    _KnownFault(
        {"deepspeed": ("0.16", None), "accelerate": ("0", "1.9")},
        _loop_accumulates_shards,
        f"a loop that calls accelerator.accumulate fails: {_NO_SYNC}",
        "Use accelerate 1.9 or later, or deepspeed 0.15.4.",
        "warning",
    ),
    _KnownFault(
        {"transformers": ("4.46.2", "4.46.3")},
        _trainer_syncs_ranks,
        "the Trainer runs the last pass of each step under no_sync, so the GPUs do not share its gradients",
        "Use transformers 4.46.3 or later.",
    ),
    _KnownFault(
        {"deepspeed": ("0.15", None), "transformers": ("0", "4.45")},
        _automatic_prefetch,
        '"auto" becomes a fraction here for most models, which DeepSpeed refuses',
        "Give a whole number, or use transformers 4.45 or later.",
        "warning",
    ),
    _KnownFault(
        {"torch": ("2.6", None), "transformers": ("0", "4.47")},
        resumes,
        "resuming fails, as torch.load refuses the checkpoint's random state",
        "Use transformers 4.47 or later, or torch 2.5.",
    ),
    _KnownFault(
        {"torch": ("0", "2.6"), "transformers": ("4.52", None)},
        resumes,
        "resuming fails, as the Trainer refuses to call this torch's torch.load",
        "Use torch 2.6 or later.",
    ),
    _KnownFault(
        {"transformers": ("0", "4.46")},
        _trainer_accumulates,
        "the loss is a mean of each pass's mean, so short samples weigh more than they would in one batch",
        "Use transformers 4.46.3 or later.",
        "note",
    ),
)


@rule("error", repaired_by_run=True)
def known_bad_release(launch: Launch) -> Faults:
    """Releases that fail with these settings, such as DeepSpeed 0.16 with accumulation before transformers 4.47.1."""
    for known in _KNOWN_FAULTS:
        applies = all(
            launch.knows_release(library) and is_between(launch.versions[library], *span)
            for library, span in known.releases.items()
        )
        if applies and (setting := known.trigger(launch)):
            releases = " and ".join(f"{library} {launch.versions[library]}" for library in known.releases)
            yield Fault(setting, f"With {releases}, {known.outcome}.", known.fix, known.severity)
