"""A framework, and a recipe of its as it is read."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptlaunch.common.documents import KeyPath
from ckptlaunch.job.tasks import SUPERVISED, Task
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.deepspeed_keys import BATCH_KEYS
from ckptlaunch.libraries.zero_settings import auto_sizes

Edits = dict[str, Any]  # new values for a recipe's own keys
_OFFLOAD_SECTIONS = {"optimizer": "offload_optimizer", "params": "offload_param"}
_OFF: tuple[object, ...] = (None, False, "", "none", "None", [], {})  # 0 equals False


class StockDeepSpeed(NamedTuple):
    """A DeepSpeed file that a framework ships. Its other settings are `auto`, or DeepSpeed's defaults."""

    stage: int
    offload: tuple[str, ...] = ()  # as a job's `offload` names them

    @property
    def config(self) -> dict[str, Any]:
        zero: dict[str, Any] = {_OFFLOAD_SECTIONS[what]: {"device": "cpu"} for what in self.offload}
        if self.stage == 3:
            zero["stage3_gather_16bit_weights_on_model_save"] = True
            zero |= dict.fromkeys(auto_sizes(hidden=1), "auto")
        return {
            **dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto"),
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto"},
            "zero_optimization": {"stage": self.stage, **zero},
        }


class Refusal(NamedTuple):
    """Something in a recipe at which its framework stops."""

    at: Setting
    what: str
    fix: str
    in_every_release: bool = True


class OwnAttention(NamedTuple):
    """The attention that a framework gives a model, in place of the one that the recipe asks for."""

    attention: str  # as a job names it
    note: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Framework:
    name: str
    package: str
    command: tuple[str, ...]  # that trains a recipe
    training_modules: tuple[str, ...]  # a script that imports one of these is its trainer
    takes_trainer_arguments: bool = False  # under the Trainer's own names
    recognises: Callable[[Collection[str]], bool]  # by a recipe's keys
    read: Callable[["Reading"], None]
    edits: Callable[["Reading", str, Any], Edits | None]  # its own way to give a job key a value
    own_attention: Callable[["Reading", str], OwnAttention | None] | None = None  # by the model's type
    libraries: Mapping[str, str]  # the newest releases that it allows
    harmless: tuple[str, ...]  # the keys that move no memory; one that ends in `_` stands for a family
    uncounted: tuple[str, ...]  # its other keys that are not read, so that they pass for no misspellings
    terms: Mapping[str, str]  # its names for what findings mention, beside the arguments that it renames
    stock_deepspeed: Mapping[str, StockDeepSpeed]  # by path in its repository


@dataclass(eq=False)
class Reading:
    """A recipe in the Trainer's and TRL's terms. A framework's `read` fills it in.

    This is an allow-list: a key that is switched on, and that nothing asked for, is not understood.
    """

    framework: Framework
    layers: tuple[Config, ...]  # the recipe and the flags over it, weakest first
    card_has_bf16: bool = True

    task: Task = SUPERVISED
    trainer: str = "transformers"
    job_keys: dict[str, Any] = field(default_factory=dict)  # what no argument can say
    gpus: int | None = None  # as a rule, a recipe leaves them to its command
    upcasts_weights: bool = False  # to fp32, once they are loaded, unless ZeRO-3 has split them
    image_key: str | None = None  # it shows that samples hold images, and not how many
    refusals: list[Refusal] = field(default_factory=list)
    own_names: dict[str, str] = field(default_factory=dict)  # by the argument that means the same
    _arguments: dict[str, Setting] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)
    _doubts: list[str] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for layer in self.layers for key in layer.data))

    def peek(self, *path: str) -> Setting:
        """A setting, without counting it as understood. An empty value is as good as none."""
        found = (layer.at(*path) for layer in reversed(self.layers))
        given = next((setting for setting in found if setting.value is not None), None)
        return given or self.layers[0].at(*path)._replace(given=False)

    def get(self, key: str, default: Any = None) -> Setting:
        """A setting that is understood. Where it is left out, it holds the framework's default."""
        self._asked.add(key)
        setting = self.peek(key)
        return setting if setting.given else setting.holding(default)

    def is_on(self, key: str, *, default: bool = False) -> bool:
        setting = self.get(key, default)
        if setting.switch is None:
            self.doubt(key)
        return bool(setting.switch)

    def put(self, argument: str, setting: Setting) -> None:
        """Gives an argument the setting's value. Findings about it are placed at that setting."""
        if setting.value is not None:
            self._arguments[argument] = setting._replace(path=(argument,), given=True)

    def rename(self, argument: str, key: str, default: Any = None) -> None:
        """Reads a key that means the same as an argument."""
        self.put(argument, self.get(key, default))
        if key != argument:
            self.own_names[argument] = key

    def argument(self, name: str) -> Any:
        return self._arguments[name].value if name in self._arguments else None

    def doubt(self, name: str) -> None:
        self._doubts.append(name)

    def refuse(self, key: str, what: str, fix: str, *, in_every_release: bool = True) -> None:
        self.refusals.append(Refusal(self.peek(key), what, fix, in_every_release))

    @property
    def arguments(self) -> Config:
        """The arguments that the framework would give its trainer."""
        recipe = self.layers[0]
        lines: dict[KeyPath, int] = {path: line for path, line in recipe.lines.items() if len(path) != 1}
        lines |= {(name,): setting.line for name, setting in self._arguments.items() if setting.line}
        data = {name: setting.value for name, setting in self._arguments.items()}
        return Config(recipe.name, data, lines, {(name,): each for name, each in self._arguments.items()})

    @property
    def known_keys(self) -> set[str]:
        return {*self._asked, *self.framework.harmless, *self.framework.uncounted}

    def unread(self) -> Iterator[Setting]:
        """The settings that nothing asked for, and that are not known to be harmless."""
        harmless = self.framework.harmless
        families = tuple(name for name in harmless if name.endswith("_"))
        for key in self.keys:
            if key not in self._asked and key not in harmless and not key.startswith(families):
                yield self.peek(key)

    @property
    def may_save_memory(self) -> bool:
        """Whether it switches on a feature of its framework's that is not counted, as most of them save memory."""
        return any(name in self.framework.uncounted for name in self.not_understood)

    @property
    def not_understood(self) -> list[str]:
        return [*self._doubts, *(setting.key for setting in self.unread() if not is_off(setting))]


def is_off(setting: Setting) -> bool:
    return setting.value in _OFF or setting.switch is False
