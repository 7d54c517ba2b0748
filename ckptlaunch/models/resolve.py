"""Find the config that a job's `model` names, and make its shape."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.errors import CannotEstimateError, InputError, did_you_mean, shown
from ckptlaunch.common.secrets import hide
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.models.config import (
    max_positions,
    processor_pixels,
    read_model_config,
    reads_whole_sequence,
    stored_labels,
    with_its_real_head,
)
from ckptlaunch.models.families import FAMILIES, known_shape
from ckptlaunch.models.quantization import read_quantization, stated_dtype
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.sizes import parameters_named, typical_shape
from ckptlaunch.spec import Training


def find_model(name: str, revision: str = "main", trust_remote_code: bool = False) -> ModelShape:
    """Finds the shape of the model that a name means.

    A path wins over a size, a size over the catalogue, and the catalogue over the hub.
    """
    if path := local_config(name):
        return shape_from_config(
            name, read_model_config(path), "its config.json", trust_remote_code, path.parent
        )
    if (parameters := parameters_named(name)) is not None:
        return typical_shape(name, parameters)
    if revision == "main" and (entry := catalogue_name(name)):
        return shape_from_config(name, CATALOGUE[entry], f"{entry} in the catalogue")
    path = _hub_config(name, revision)
    origin = "its config.json on the hub"
    return shape_from_config(name, read_model_config(path), origin, trust_remote_code, name, revision)


class Shapes(NamedTuple):
    """The shape of each model that a job loads."""

    trained: ModelShape
    frozen: Mapping[str, ModelShape]  # by the name that the job gives it


def find_shapes(training: Training, trained: ModelShape | None = None) -> Shapes:
    """Looks up a job's models. `trained` is for a caller that already has that one."""
    if trained is None:
        if training.model is None:
            raise CannotEstimateError("No model is named.")
        trained = find_model(training.model, training.revision, training.trust_remote_code)
    names = [training.teacher] if training.teacher else []
    names += training.reward_models if training.generates else ()
    return Shapes(trained, {name: find_model(name, "main", training.trust_remote_code) for name in names})


def local_config(name: str) -> Path | None:
    """The config.json that a name means, if it is the path of one or of its folder."""
    try:
        path = Path(name).expanduser()
        if path.is_file():
            return path
        if (path / "config.json").is_file():
            return path / "config.json"
    except PermissionError as error:
        if os.path.lexists(path):
            raise InputError(f"model: cannot read {name}: {error.strerror}. Check the permissions.") from None
    except (OSError, RuntimeError):  # too long to be a path, or an unknown ~user
        return None
    return None


def shape_from_config(
    name: str,
    config: Mapping[str, Any],
    origin: str,
    trust_remote_code: bool = False,
    location: str | Path | None = None,
    revision: str = "main",
) -> ModelShape:
    """Reads a config by its family's formula, or else traces it. `location` is where its own code would be."""
    if not isinstance(config.get("model_type"), str):
        raise InputError(
            f"model: the config of {name} has no model_type. Name a transformers model's config.json."
        )
    _refuse_misspelt_type(name, config)
    shape = known_shape(name, config)
    if shape is None or shape.vision:
        from ckptlaunch.models.trace_protocol import RemoteCode
        from ckptlaunch.models.traced_shape import traced_shape
        from ckptlaunch.models.tracer import Tracer

        remote = None
        if trust_remote_code and location:
            whole = location.absolute() if isinstance(location, Path) else location
            remote = RemoteCode(location=str(whole), revision=revision)
        tracer = Tracer(name, with_its_real_head(config), remote)
        shape = replace(shape, tracer=tracer) if shape else traced_shape(name, tracer)
    if shape.structure:
        release = shape.structure["traced_with"]
        origin += f"; {shape.model_type} has no formula, so its code in transformers {release} was traced"
    if shape.vision and (pixels := processor_pixels(location)):
        shape = replace(shape, vision=shape.vision._replace(processor_pixels=pixels))
    quantization = read_quantization(config, name)
    is_dequantised = quantization is not None and not quantization.stays_packed
    stored_dtype = None if is_dequantised else stated_dtype(config)
    return replace(
        shape,
        origin=origin,
        quantization=quantization,
        stored_dtype=stored_dtype,
        stored_labels=stored_labels(config),
        max_positions=max_positions(config),
        reads_whole_sequence=reads_whole_sequence(config),
    )


def as_stored(loaded: ModelShape, named: ModelShape | None) -> ModelShape:
    """Corrects a shape that was read from a live model, whose config states the dtype that it was loaded in."""
    return replace(loaded, stored_dtype=named.stored_dtype if named else None)


def _refuse_misspelt_type(name: str, config: Mapping[str, Any]) -> None:
    """transformers matches the type letter for letter. A model with its own code may spell it as it likes."""
    written = config["model_type"]
    meant = written.strip().lower()
    if meant != written and meant in FAMILIES and not config.get("auto_map"):
        raise InputError(
            f"model: model_type in the config of {name} is {shown(written)}, and transformers knows it only as "
            f"{shown(meant)}. Fix the config.json."
        )


def _hub_config(name: str, revision: str) -> Path:
    """Fetches a model's config.json from the hub or its cache."""
    without_publishers = [entry.partition("/")[2] for entry in CATALOGUE]
    hint = did_you_mean(name, CATALOGUE if "/" in name else without_publishers)
    ways = f"{hint} Give a size such as 7b, a name from `ckptlaunch models`, a hub id or a folder with config.json."
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name):
        raise InputError(f"model: there is no config.json at {shown(name)}.{ways}")
    if Path(name).is_dir():
        raise InputError(
            f"model: the folder {name} holds no config.json. Name the base model's folder or hub id."
        )

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except errors.GatedRepoError:
        raise InputError(
            f"model: {name} is gated. Accept its terms and run `hf auth login`, or give its size."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"revision: {name} has no branch or commit {shown(revision)}. Check it on the hub."
        ) from None
    except errors.LocalEntryNotFoundError:
        cause = "is not in the catalogue or the cache, and the hub is offline or refused it"
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        cause = "is not in the catalogue, and the hub has no config.json for it that you can read"
    except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
        first_line = str(error).partition("\n")[0]
        cause = f"could not be read from the hub ({hide(first_line)[:120]})"
    raise InputError(f"model: {name} {cause}.{ways}")


def loadable_name(name: str) -> str | None:
    """What `from_pretrained` would take for this model; None for a size."""
    if path := local_config(name):
        return str(path.parent)
    if parameters_named(name) is not None:
        return None
    if "/" not in name and (entry := catalogue_name(name)):
        return entry if entry.lower().endswith(name.lower()) else f"{entry.partition('/')[0]}/{name}"
    return name
