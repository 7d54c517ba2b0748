"""What `ckptlaunch selftest` has measured of this machine's cards. Each card has a file in the cache."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

from ckptlaunch.common.cache import cache_folder
from ckptlaunch.common.own_files import OwnFile, write_json
from ckptlaunch.common.units import MIB
from ckptlaunch.hardware.detect import output_of
from ckptlaunch.hardware.visible_gpus import Device
from ckptlaunch.libraries.versions import installed

MEASURED_KEYS = ("gpu_context", "gpu_tflops", "gpu_link", "host_link")  # the job keys that these fill in

_FORMAT = 1
_LEAST_RATE = 1e-6
_MOST_RATE = 1e6  # TFLOPS or GB/s, and far beyond any card


class UnusableMeasurementError(Exception):
    """A card's file is damaged or out of date. The message is a clause that says which."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One card's figures. Memory is in bytes, and links are in GB/s."""

    day: str
    context: int  # what a process took on the card beyond torch's own pool
    context_with_peers: int  # the same after a collective, which adds NCCL's buffers
    tflops: float  # of large 16-bit matrix products
    host_link: float
    gpu_link: float | None  # None if the card was measured alone
    peers: list[str]  # the cards of that collective, each by its `card_name`


def card_name(device: Device) -> str:
    """Tells this card from every other, as many machines may share one home folder."""
    has_uuid = device.uuid != device.number  # torch lists cards by their number alone
    identity = (device.uuid, device.name, device.total, "" if has_uuid else os.uname().nodename)
    return f"card-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"


def job_values(cards: Sequence[Measurement], names: Sequence[str]) -> dict[str, Any]:
    """The job keys for a run on these cards, which the worst of them decides. `names` are their own."""
    values: dict[str, Any] = {
        "gpu_tflops": min(card.tflops for card in cards),
        "host_link": min(card.host_link for card in cards),
    }
    are_several = len(cards) > 1
    context = max(card.context_with_peers if are_several else card.context for card in cards)
    if context >= MIB:  # the least that a job can state
        values["gpu_context"] = context
    links = [card.gpu_link for card in cards if card.gpu_link and set(names) <= set(card.peers)]
    if are_several and len(links) == len(cards):
        values["gpu_link"] = min(links)
    return values


def store_measurements(devices: Sequence[Device], cards: Sequence[Measurement]) -> Path | None:
    """Returns the folder in which they now are, or None if it cannot be written."""
    about = {"format": _FORMAT, "versions": _versions()}
    written = [
        write_json(_path(device), about | {"measured": asdict(card)})
        for device, card in zip(devices, cards, strict=True)
    ]
    return _folder() if all(written) else None


def stored_measurements(devices: Sequence[Device]) -> list[Measurement]:
    """One for each card, or none if any card has never been measured. Raises UnusableMeasurementError."""
    if not all(os.path.lexists(_path(device)) for device in devices):
        return []
    versions = _versions()
    return [_read(device, versions) for device in devices]


def _folder() -> Path:
    return cache_folder() / "cards"


def _path(device: Device) -> Path:
    return _folder() / f"{card_name(device)}.json"


def _versions() -> dict[str, str]:
    """What brings the kernels and the collectives, and so can change the figures."""
    drivers = output_of(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]).split()
    return {"torch": installed().get("torch", ""), "driver": drivers[0] if drivers else ""}


def _read(device: Device, versions: dict[str, str]) -> Measurement:
    path = _path(device)
    stored = OwnFile(path, lambda value: isinstance(value, dict)).read()
    try:
        if stored["format"] > _FORMAT:
            raise UnusableMeasurementError("a later release of ckptlaunch stored them")
        changed = [name for name, version in versions.items() if stored["versions"][name] != version]
        card = Measurement(**stored["measured"])
        is_sound = stored["format"] == _FORMAT and _is_sound(card, device)
    except (TypeError, KeyError, ValueError):
        is_sound = False
    if not is_sound:
        raise UnusableMeasurementError(f"{path} is damaged")
    if changed:
        raise UnusableMeasurementError(f"they were measured with another {' and '.join(changed)}")
    return card


def _is_sound(card: Measurement, device: Device) -> bool:
    sizes = (card.context, card.context_with_peers)
    rates = [card.tflops, card.host_link, *([] if card.gpu_link is None else [card.gpu_link])]
    return (
        date.fromisoformat(card.day).isoformat() == card.day
        and all(type(size) is int and 0 <= size < device.total for size in sizes)
        and all(type(rate) in (int, float) and _LEAST_RATE <= rate <= _MOST_RATE for rate in rates)
        and isinstance(card.peers, list)
        and all(isinstance(peer, str) for peer in card.peers)
    )
