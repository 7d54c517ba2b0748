"""The time and the money that each of several plans needs to finish, and which of them need the least."""

from collections.abc import Callable, Sequence

from ckptlaunch.cli.screen import Screen, count_text, duration_text, money_text
from ckptlaunch.estimate.verdict import Verdict
from ckptlaunch.planning.plan import Plan

_TOKENS_TO_QUOTE = 10**9  # where the job does not say how many it has


def marks(plans: Sequence[Plan]) -> list[dict[str, bool]]:
    """For each plan, whether it is the fastest and whether it is the cheapest.

    A setup that may run out of memory is marked only if no other surely fits.
    """
    sure = [plan for plan in plans if plan.verdict is Verdict.FITS]
    candidates = sure or [plan for plan in plans if plan.fits]
    fastest = _least(candidates, _seconds, then=_cost)
    cheapest = _least([plan for plan in candidates if plan.spec.machine.price], _cost, then=_seconds)
    return [{"fastest": plan is fastest, "cheapest": plan is cheapest} for plan in plans]


def _least(
    plans: Sequence[Plan], figure: Callable[[Plan], float], then: Callable[[Plan], float]
) -> Plan | None:
    return min(plans, key=lambda plan: (figure(plan), then(plan)), default=None)


def _tokens(plan: Plan) -> int:
    return plan.spec.training.tokens or _TOKENS_TO_QUOTE


def _seconds(plan: Plan) -> float:
    return plan.seconds_for(_tokens(plan))


def _cost(plan: Plan) -> float:
    return plan.cost_of(_seconds(plan)) or 0


def show_finish(screen: Screen, plans: Sequence[Plan], cards_text: Callable[[Plan], str]) -> None:
    """Shows a row for each plan that fits, if the job has tokens or a price."""
    has_price = any(plan.spec.machine.price for plan in plans)
    has_tokens = any(plan.spec.training.tokens for plan in plans)
    rows = [
        (
            cards_text(plan),
            plan.spec.training.mode,
            duration_text(_seconds(plan)),
            money_text(_cost(plan)) if plan.spec.machine.price else "",
            " and ".join(name for name, is_marked in marked.items() if is_marked),
        )
        for plan, marked in zip(plans, marks(plans), strict=True)
        if plan.fits
    ]
    if not (rows and (has_price or has_tokens)):
        return
    screen.line()
    screen.line((f"To train on {count_text(_tokens(plans[0]))} tokens", "bold"))
    screen.table(("GPUs", "mode", "time", "cost" if has_price else "", ""), rows, right=(2, 3))
    if not has_tokens:
        screen.line("Give --tokens or --dataset to see the figures for your whole job.")
    if not has_price:
        screen.line("Give --price, with one price for each --gpu-type, to see the cost.")
