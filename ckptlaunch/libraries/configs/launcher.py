"""The options of `accelerate launch`, from its config file and its flags."""

from dataclasses import dataclass
from functools import cached_property

from ckptlaunch.libraries import accelerate_keys
from ckptlaunch.libraries.configs.settings import Config, Setting


@dataclass(frozen=True, kw_only=True)
class Launcher:
    file: Config | None
    flags: tuple[Config, ...] = ()  # weakest first
    elsewhere: Config  # where an absent option is placed when there is neither

    @cached_property
    def options(self) -> dict[str, Setting]:
        """The options that are given, by flag name. The launcher pours every section into one namespace."""
        found: dict[str, Setting] = {}
        if self.file:
            found = {setting.key: setting for setting in self.file.settings()}
            for name in accelerate_keys.SECTIONS:
                found |= {option_name(setting): setting for setting in self.file.settings(name)}
        for flags in self.flags:
            found |= {setting.key: setting for setting in flags.settings()}
        return found

    def option(self, name: str) -> Setting:
        """An option, or the place where it would go."""
        if name in self.options:
            return self.options[name]
        if self.file:
            home = next((key for key, names in accelerate_keys.SECTION_KEYS.items() if name in names), None)
            return self.file.at(home, name) if home else self.file.at(name)
        if self.flags:
            return self.flags[-1].at(name)
        return self.elsewhere.at(name)._replace(value=None, given=False)

    def is_flag(self, setting: Setting) -> bool:
        return any(setting == flags.at(setting.key) for flags in self.flags)

    @cached_property
    def distributed_type(self) -> str | None:
        for flag, name in accelerate_keys.TYPE_FLAGS.items():
            if self.option(flag).switch:
                return name
        setting = self.option("distributed_type")
        if setting.given and not setting.value:  # an unquoted NO, or nothing: either starts one process
            return "NO"
        return setting.choice(accelerate_keys.DISTRIBUTED_TYPES)

    @property
    def precision(self) -> Setting:
        """The launcher's mixed precision. Its value is None if it names none that accelerate knows."""
        option = self.option("mixed_precision")
        if not option.given and self.option("fp16").switch:
            return self.option("fp16").holding("fp16")
        if option.value is False:  # an unquoted no
            return option.holding("no")
        return option.holding(option.choice(accelerate_keys.PRECISIONS))


def option_name(setting: Setting) -> str:
    """The flag that a key in one of the file's sections stands for."""
    prefix = accelerate_keys.PREFIXES.get(setting.path[0], "")
    return setting.key if setting.key.startswith(prefix) else prefix + setting.key
