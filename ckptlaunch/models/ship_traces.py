"""`make traces`: trace the catalogue's models again, under every setting that a job can need."""

import itertools
import json
import lzma
from collections.abc import Iterator, Mapping
from typing import Any

from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.trace_process import ask_trace_process
from ckptlaunch.models.trace_protocol import Request, Setting, Structure
from ckptlaunch.models.tracer import SHIPPED, STRUCTURE, entries_of, key_of, shipped_path
from ckptlaunch.spec.widths import HALF, SINGLE


def models_to_ship() -> dict[str, dict[str, Any]]:
    """Those with no formula, and those whose formula leaves out the vision tower."""
    shapes = {name: known_shape(name, config) for name, config in CATALOGUE.items()}
    return {name: CATALOGUE[name] for name, shape in shapes.items() if shape is None or shape.vision}


def settings_to_ship(config: Mapping[str, Any], structure: Structure) -> Iterator[Setting]:
    precisions = [
        Setting(weight_width=width, autocast=autocast, trained=trained)
        for width, autocast, trained in itertools.product((HALF, SINGLE), (False, True), (False, True))
    ]
    precisions += [
        Setting(weight_width=width, autocast=True, linears_keep_dtype=True) for width in (HALF, SINGLE)
    ]
    # Only some of them run only where a user has installed those, and transformers is then there to trace.
    all_or_none = dict.fromkeys((tuple(structure["kernel_packages"]), ()))
    for eager in (False, True):
        for setting in precisions:
            if known_shape("", config) is None and (structure["has_own_attention"] or not eager):
                yield from (setting._replace(eager=eager, kernels=kernels) for kernels in all_or_none)
            if structure["vision"]:
                yield setting._replace(of_tower=True, eager=eager)


def traced_afresh(config: Mapping[str, Any], setting: Setting | None) -> dict[str, Any]:
    answer = ask_trace_process(Request(config=dict(config), remote=None, setting=setting), lambda _: None)
    if "error" in answer:
        raise RuntimeError(f"{config['model_type']} under {setting}: {answer['error']}")
    return entries_of(answer)


def all_traces(config: Mapping[str, Any]) -> dict[str, Any]:
    entries = traced_afresh(config, None)
    for setting in settings_to_ship(config, entries[STRUCTURE]):
        if key_of(setting) not in entries:
            entries |= traced_afresh(config, setting)
    return entries


def main() -> None:
    SHIPPED.mkdir(exist_ok=True)
    configs = {shipped_path(config): config for config in models_to_ship().values()}
    for path, config in configs.items():
        lines = (
            f"{key}\t{json.dumps(entry, separators=(',', ':'))}\n"
            for key, entry in all_traces(config).items()
        )
        path.write_bytes(lzma.compress("".join(lines).encode()))
        print(path.name)
    for path in set(SHIPPED.glob("*.xz")) - set(configs):
        path.unlink()


if __name__ == "__main__":
    main()
