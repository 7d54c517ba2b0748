"""Fit the step-time model's numbers for Hopper, Blackwell and experts to the recent runs.

    python benchmarks/speed_fit.py [--rows]

It prints each number as the estimator has it and as the fit gives it. It then leaves each source out of
the fit in turn, and gives the error on that source's runs, which the fit has not seen.
"""

import argparse
import math
from dataclasses import dataclass

import accuracy

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate import rates, speed
from ckptlaunch.models.resolve import Shapes, find_shapes
from ckptlaunch.spec import Spec

# Where the fit starts, and what it keeps for a number that no run bears on. A name is a constant of the model,
# or a generation and a field of its efficiency.
START = {
    "hopper matmul": 0.65,
    "hopper attention": 0.35,
    "hopper tuned_attention": 0.55,
    "blackwell matmul": 0.60,
    "GROUPED_SHARE": 0.70,
    "OVERLAP_WITH_EXPERTS": 0.80,
}
_CANDIDATES = [hundredths / 100 for hundredths in range(101)]
_LEAST_EFFICIENCY = 0.1
_PULL = 0.25


@dataclass
class Timed:
    id: str
    measured: float
    spec: Spec
    shapes: Shapes

    @property
    def source(self):
        return accuracy.source_of(self.id)

    def ratio(self):
        return speed.estimate_speed(self.spec, self.shapes).tokens_per_second_per_gpu / self.measured


def timed_runs():
    """The recent runs with a speed that any fitted number bears on."""
    runs = []
    for run in accuracy.read_runs([accuracy.RECENT]):
        if (
            run.get("tokens_per_second_per_gpu")
            and accuracy.source_of(run["id"]) not in accuracy.SLOW_BY_DESIGN
        ):
            spec = make_plan(Job(**run["job"])).spec
            if spec.machine.gpu.generation in ("hopper", "blackwell"):
                runs.append(
                    Timed(run["id"], run["tokens_per_second_per_gpu"], spec, find_shapes(spec.training))
                )
    return runs


def home_of(name):
    return rates if hasattr(rates, name) else speed


def in_use(name):
    generation, _, field = name.partition(" ")
    return getattr(rates.EFFICIENCY[generation], field) if field else getattr(home_of(name), name)


def use(values):
    for name, value in values.items():
        generation, _, field = name.partition(" ")
        if field:
            rates.EFFICIENCY[generation] = rates.EFFICIENCY[generation]._replace(**{field: value})
        else:
            setattr(home_of(name), name, value)


def misfit(values, runs):
    """The runs' absolute log errors, which one odd run moves little, and a slight pull back to the start."""
    use(values)
    pull = sum((values[name] - START[name]) ** 2 for name in values) * _PULL
    return sum(abs(math.log(run.ratio())) for run in runs) + pull


def candidates(name):
    return [each for each in _CANDIDATES if each >= _LEAST_EFFICIENCY or name == "OVERLAP_WITH_EXPERTS"]


def fit(runs):
    """Tries every value of one number at a time, until none changes."""
    values, before = dict(START), None
    while values != before:
        before = dict(values)
        for name in values:
            values[name] = min(
                candidates(name), key=lambda each, name=name: misfit(values | {name: each}, runs)
            )
    return values


def errors(values, runs):
    use(values)
    return {run.id: run.ratio() - 1 for run in runs}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", action="store_true", help="print every run's errors too")
    arguments = parser.parse_args()
    runs, shipped = timed_runs(), {name: in_use(name) for name in START}
    fitted = fit(runs)
    for name in START:
        print(f"{name:24}start {START[name]:.2f}   fitted {fitted[name]:.2f}   in use {shipped[name]:.2f}")
    seen = errors(fitted, runs)
    print(f"\n{'Fitted to all':14}{accuracy.summary(list(seen.values()))}\nLeft out")

    unseen = {}
    for source in sorted({run.source for run in runs}):
        values = fit([run for run in runs if run.source != source])
        own = errors(values, [run for run in runs if run.source == source])
        unseen |= own
        numbers = " ".join(f"{each:.2f}" for each in values.values())
        print(f"  {source:12}{accuracy.summary(list(own.values()))}   {numbers}")
    print(f"  {'all':12}{accuracy.summary(list(unseen.values()))}")
    with_experts = [unseen[run.id] for run in runs if run.shapes.trained.has_experts]
    print(f"  {'experts':12}{accuracy.summary(with_experts)}")
    for run in runs if arguments.rows else []:
        print(f"{run.id:36}fitted {seen[run.id]:+7.1%}   left out {unseen[run.id]:+7.1%}")


if __name__ == "__main__":
    with accuracy.without_local_measurements():
        main()
