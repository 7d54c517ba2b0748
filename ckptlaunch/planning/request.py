"""A Request: all that was said about a job and who said it, before any of our defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.job.strategies import Backend
from ckptlaunch.job.values import same_value
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning import stored_plans
from ckptlaunch.planning.layers import Layer, Stacked, stack
from ckptlaunch.spec.job_keys import without_derived

if TYPE_CHECKING:
    from ckptlaunch.libraries.script import Script
    from ckptlaunch.libraries.understanding import Doubts
    from ckptlaunch.planning.script_layers import ScriptBatch, ScriptLayers

_DESCRIBE_A_SCRIPT = ("model", "mode", "seq_len")


@dataclass(frozen=True, kw_only=True)
class Request:
    layers: tuple[Layer, ...] = ()  # the flags, a preset and the like
    stored: StoredJob = field(default_factory=lambda: StoredJob({}, {}))  # the job file or plan
    last_words: tuple[Layer, ...] = ()  # laid over all else in their order; a None removes a value

    script: "Script | None" = None
    keep_script_settings: bool = False
    observed: Mapping[str, Any] = field(default_factory=dict)  # job keys that running the script showed
    found_unknown: tuple[str, ...] = ()  # what is not understood in its real objects, or in files

    shape: ModelShape | None = None  # of the model, where it is known without looking it up
    notes: tuple[str, ...] = ()
    excluded: Mapping[Backend, str] = field(default_factory=dict)  # each with the reason
    ruled_out: Mapping[str, str] = field(default_factory=dict)  # keys to leave switched off, likewise
    for_cluster: bool = False  # this machine is only the login node
    stored_is_final: bool = False  # its values and origins hold as they stand, whatever the script says
    reopens_choices: bool = False  # what the search chose for the stored plan is chosen again

    def with_values(self, values: Mapping[str, Any], origin: Origin) -> "Request":
        return replace(self, last_words=(*self.last_words, Layer(origin, values)))

    @property
    def values(self) -> Mapping[str, Any]:
        """The clean value of each key that is not open."""
        return self._stacked.values

    @property
    def origins(self) -> Mapping[str, Origin]:
        return self._stacked.origins

    @property
    def named_script(self) -> "Script":
        """The script, for a caller that cannot do without one."""
        if self.script is None:
            raise InputError("No script is named. Add it after the options.")
        return self.script

    @property
    def undescribed(self) -> list[str]:
        """The keys that the user or the script must still give, since we assume nothing about a script's job."""
        return [key for key in _DESCRIBE_A_SCRIPT if self.script and key not in self.values]

    @cached_property
    def doubts(self) -> "Doubts | None":
        """What reading the script leaves open, less what a rehearsal has settled or the user vouches for."""
        if self.script is None:
            return None
        from ckptlaunch.libraries.understanding import doubts_about

        given = [key for key, origin in self.origins.items() if origin.is_demand and not origin.is_ours]
        return doubts_about(self.script, given).without(self.values.get("understood", ()))

    @property
    def scripts_own_settings(self) -> Mapping[str, tuple[Any, Origin]]:
        """The micro-batch and the checkpointing with which the script runs by itself, each with its origin."""
        return self._from_script.own_settings if self._from_script else {}

    @property
    def script_batch(self) -> "ScriptBatch | None":
        if self.script is None or self._from_script is None:
            return None
        in_job_file = Origin.JOB_FILE in map(self.origins.get, ("global_batch", "grad_accum"))
        if self.script.computes_batch and in_job_file and not self.observed:
            return None  # it is only partly readable, and the ranks check the real one
        return self._from_script.batch

    @property
    def script_changes(self) -> list[str]:
        """What the user's values change in the script, each as old → new."""
        if self._from_script is None:
            return []
        stated = self._from_script.stated.values
        changes = []
        for key, old in {**self._from_script.defaults.values, **stated}.items():
            origin = self.origins.get(key)
            overrules = origin is Origin.FLAG or (origin and origin.is_demand and key in stated)
            if overrules and not same_value(key, old, self.values.get(key)):
                changes.append(f"{key}: {spelled(old)} → {spelled(self.values.get(key))}")
        return changes

    @cached_property
    def changed_in_stored_plan(self) -> set[str]:
        """The keys in which this request differs from the plan that it starts from, if it starts from one."""
        if self.stored_is_final or not self.stored.origins:
            return set()
        return stored_plans.changed_keys(self.stored, self._stack_without(set()))

    @property
    def keeps_stored_machine(self) -> bool:
        """Whether it starts from a plan, and is for the same cards as that was."""
        return bool(self.stored.origins) and self.changed_in_stored_plan.isdisjoint(stored_plans.WHICH_CARDS)

    @cached_property
    def _stacked(self) -> Stacked:
        if self.stored_is_final:
            values = without_derived(self.stored.values, self.stored.origins)
            origins = {key: self.stored.origins[key] for key in values}
        else:
            self._refuse_contradictions()
            values, origins = self._stack_without(self._dropped_from_stored())
        for layer in self.last_words:
            values |= layer.values
            origins |= dict.fromkeys(layer.values, layer.origin)
        given = {key: value for key, value in values.items() if value is not None}
        return Stacked(given, {key: origins[key] for key in given})

    def _dropped_from_stored(self) -> set[str]:
        if not self.stored.origins:
            return set()
        whole = self._stack_without(set())
        dropped = stored_plans.stale_keys(self.stored, whole, has_script=self.script is not None)
        if self.reopens_choices:
            dropped |= stored_plans.planners_choices(self.stored)
        return dropped

    def _stack_without(self, dropped_from_stored: set[str]) -> Stacked:
        layers = self._users_layers(dropped_from_stored)
        if self._from_script:
            layers += [self._from_script.defaults, self._from_script.stated]
        return stack(layers)

    def _users_layers(self, dropped_from_stored: set[str]) -> list[Layer]:
        return [*self.layers, *stored_plans.stored_layers(self.stored, dropped_from_stored)]

    def _given_by(self, *origins: Origin) -> dict[str, Any]:
        layers = (layer for layer in self._users_layers(set()) if layer.origin in origins)
        return {key: value for layer in layers for key, value in layer.values.items()}

    @cached_property
    def _from_script(self) -> "ScriptLayers | None":
        if self.script is None or self.stored_is_final:
            return None
        from ckptlaunch.planning.script_layers import script_layers

        return script_layers(
            self.script,
            self.observed,
            asked_for=self._given_by(Origin.FLAG, Origin.JOB_FILE),
            preset_keys=self._given_by(Origin.PRESET, Origin.STORED_PLAN),
            keep_settings=self.keep_script_settings,
            named_versions=stack(self._users_layers(set())).values.get("versions", {}),
        )

    def _refuse_contradictions(self) -> None:
        if self._from_script is None:
            return
        in_job_file = self._given_by(Origin.JOB_FILE)
        flags = self._given_by(Origin.FLAG)
        for key, in_script in self._from_script.stated.values.items():
            if key in in_job_file and key not in flags and not same_value(key, in_job_file[key], in_script):
                raise contradiction(key, in_job_file[key], in_script)


def contradiction(key: str, in_job_file: Any, in_script: Any) -> InputError:
    return InputError(
        f"The job file says {key}: {spelled(in_job_file)}, but the script sets {spelled(in_script)}. "
        f"Remove one of them, or pass {flag(key)} to overrule both."
    )
