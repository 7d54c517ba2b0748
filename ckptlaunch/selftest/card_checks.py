"""Check and measure the cards, and keep their figures for later plans."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any

from ckptlaunch.common.cache import CACHE_VARIABLE, cache_folder
from ckptlaunch.common.own_files import read_json
from ckptlaunch.hardware.measurements import Measurement, card_name, store_measurements
from ckptlaunch.hardware.visible_gpus import Device, busy_devices
from ckptlaunch.job.strategies import unsharded_strategy
from ckptlaunch.selftest.results import Check, CheckFailedError, Results
from ckptlaunch.selftest.task_files import report_of_rank
from ckptlaunch.selftest.workshop import Workshop

CARDS = "cards"

_DIGITS = 3  # the measurements vary by more than this shows
# What each part of the probe compares, and the unit of its rate.
_PARTS = {
    "matrix-products": ("16-bit products match the host's", "TFLOPS"),
    "host-copies": ("copies to a card and back are unchanged", "GB/s"),
    "collectives": ("sums and gathers over the cards are right", "GB/s"),
}


def check_cards(workshop: Workshop, results: Results) -> Iterator[Check]:
    """Yields the checks. If all pass, the figures are put in the results, and stored."""
    devices = workshop.subject.devices
    busy = busy_devices(devices)
    try:
        reports = _probe(workshop)
    except CheckFailedError as error:
        yield Check(CARDS, False, str(error))
        return
    checks = [_check(part, devices, reports) for part in _PARTS if part in reports[0]]
    yield from checks
    if not all(check.passed for check in checks):
        return
    cards = [_measurement(device, report, devices) for device, report in zip(devices, reports, strict=True)]
    results.cards = {device.number: card for device, card in zip(devices, cards, strict=True)}
    if busy:
        results.why_not_stored = f"another program is using GPU {busy[0].number}"
        return
    results.stored_in = store_measurements(devices, cards)
    if results.stored_in is None:
        results.why_not_stored = f"{cache_folder()} cannot be written. Set {CACHE_VARIABLE} to another folder"


def _probe(workshop: Workshop) -> list[Any]:
    subject = workshop.subject
    folder = workshop.folder_for(CARDS, {"precision": subject.precision})
    job = subject.job_keys(subject.ranks) | {
        "model": workshop.model,
        "mode": "full",
        "seq_len": 32,
        "global_batch": subject.ranks,
        "trainer": "custom",
        "strategy": unsharded_strategy(one_process=subject.ranks == 1).name,
    }
    record = workshop.launch(folder, job, "card_probe")
    workshop.found_variables = record["job"]["env"]
    reports = [read_json(folder / report_of_rank(rank)) for rank in range(subject.ranks)]
    if not all(reports):
        raise CheckFailedError("A rank ended before it had measured its card.")
    return reports


def _check(part: str, devices: Sequence[Device], reports: Sequence[Any]) -> Check:
    claim, unit = _PARTS[part]
    pairs = zip(devices, reports, strict=True)
    if wrong := [device.number for device, report in pairs if not report[part]["is_right"]]:
        return Check(f"{CARDS}-{part}", False, f"GPU {', '.join(wrong)} gave wrong results.")
    slowest = min(_rate(report, part) for report in reports)
    return Check(f"{CARDS}-{part}", True, f"At {slowest:g} {unit}, {claim}.")


def _rate(report: Any, part: str) -> float:
    return float(f"{report[part]['rate']:.{_DIGITS}g}")


def _measurement(device: Device, report: Any, devices: Sequence[Device]) -> Measurement:
    def taken(free: int) -> int:
        """Where the card and the host share memory, what is gone is no measure of the context."""
        shares_host_memory = device.in_table and device.in_table.shares_host_memory
        return 0 if shares_host_memory else max(device.free - free, 0)

    return Measurement(
        day=date.today().isoformat(),
        context=taken(report["free_alone"]),
        context_with_peers=taken(report["free_with_peers"]),
        tflops=_rate(report, "matrix-products"),
        host_link=_rate(report, "host-copies"),
        gpu_link=_rate(report, "collectives") if "collectives" in report else None,
        peers=[card_name(each) for each in devices],
    )
