"""Render a plan's files from the templates."""

import json
import shlex
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from ckptlaunch.common.mappings import merged, section
from ckptlaunch.job.job_files import data_folder
from ckptlaunch.job.withholding import lacking_in_the_file, without_references
from ckptlaunch.libraries.dequantising import DEQUANTISED_ON_LOAD
from ckptlaunch.libraries.script_arguments import as_flags
from ckptlaunch.libraries.variables import ALLOCATOR_VARIABLES
from ckptlaunch.libraries.zero_settings import zero_settings
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.checksums import with_checksums
from ckptlaunch.render.environment import assumed_variables
from ckptlaunch.render.script_duties import script_must_set
from ckptlaunch.render.training_args import rendered_precision, training_arguments

if TYPE_CHECKING:
    import jinja2

_HIDDEN_SIZE_OF_AN_UNKNOWN_MODEL = 4096


def render_files(plan: Plan) -> dict[str, str]:
    """Text by file name: plan.json, accelerate.yaml, training_args.yaml, launch.sh and ZeRO's deepspeed.json.

    A checkpoint that must be dequantised also gets dequantised.py, since no flag asks transformers for that.
    """
    spec, overrides = plan.spec, plan.spec.overrides.public
    deepspeed = without_references(overrides.deepspeed)
    arguments = training_arguments(plan)
    stored = plan.shape and plan.shape.quantization
    dequantised = stored.method if stored and stored.method in DEQUANTISED_ON_LOAD else None
    has_tower = bool(plan.shape and plan.shape.vision)
    files = {
        "plan.json": json.dumps(plan.to_dict(), indent=2, ensure_ascii=False) + "\n",
        "accelerate.yaml": render_template(
            "accelerate.yaml", plan, settings=lambda *path: _Settings(overrides.accelerate, path)
        ),
        "training_args.yaml": render_template(
            "training_args.yaml", plan, arguments=arguments, must_set=list(script_must_set(spec, has_tower))
        ),
        "launch.sh": render_template(
            "launch.sh",
            plan,
            flags=[as_flags({argument.name: argument.value}) for argument in arguments],
            dequantises=dequantised is not None,
            assumed=assumed_variables(spec),
            newer_names=dict([ALLOCATOR_VARIABLES]),
            secret_settings=lacking_in_the_file(overrides.deepspeed) if spec.launches_deepspeed else [],
        ),
    }
    if dequantised:
        files["dequantised.py"] = render_template(
            "dequantised.py", plan, method=dequantised, switches=DEQUANTISED_ON_LOAD[dequantised]
        )
    if spec.launches_deepspeed:
        hidden = plan.shape.hidden if plan.shape else _HIDDEN_SIZE_OF_AN_UNKNOWN_MODEL
        ours = render_template("deepspeed.json", plan, zero=zero_settings(deepspeed, hidden))
        files["deepspeed.json"] = json.dumps(merged(json.loads(ours), deepspeed), indent=2) + "\n"
    return with_checksums(files)


def render_template(name: str, plan: Plan, **values: Any) -> str:
    """Renders a template, which sees the plan and each part of its Spec under its own name."""
    spec = plan.spec
    return (
        _templates()
        .get_template(f"{name}.j2")
        .render(
            plan=plan,
            training=spec.training,
            machine=spec.machine,
            layout=spec.layout,
            strategy=spec.layout.strategy,
            mesh=spec.mesh,
            precision=rendered_precision(spec),
            overrides=spec.overrides.public,
            **values,
        )
    )


def yaml_value(value: Any) -> str:
    """Writes a value as JSON, which is YAML and quotes every string, so that `no` stays text."""
    if isinstance(value, float) and "e" in repr(value):
        return f"{value:.17e}"  # YAML 1.1 reads an exponent without a decimal point as text
    return json.dumps(value, ensure_ascii=False)


class _Settings:
    """One mapping of accelerate.yaml. The job's overrides replace our lines, and their other keys follow."""

    def __init__(self, overrides: Mapping[str, Any], path: tuple[str, ...]) -> None:
        self.waiting = dict(section(overrides, *path))
        self.indent = "  " * len(path)

    def __call__(self, key: str, value: Any, reason: str) -> str:
        if key in self.waiting:
            value, reason = self.waiting.pop(key), "from the job's accelerate overrides"
        name = key if key.isidentifier() else json.dumps(key)
        return f"{self.indent}{name}: {yaml_value(value)}  # {reason}"

    def heading(self, key: str) -> str:
        self.waiting.pop(key, None)
        return f"{key}:"

    def rest(self) -> str:
        return "".join(self(key, None, "") + "\n" for key in list(self.waiting))


@cache
def _templates() -> "jinja2.Environment":
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(data_folder("templates")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(yaml=yaml_value, json=json.dumps, shell=shlex.quote, shell_words=shlex.join)
    return environment
