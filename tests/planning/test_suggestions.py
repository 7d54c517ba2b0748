"""What a plan suggests when the job does not fit."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import Job, make_plan
from tests.support.commands import cli
from tests.support.drawn_jobs import open_jobs

PINS = {
    "strategy": ["fsdp", "zero3", "ddp"],
    "backend": ["fsdp", "deepspeed"],
    "micro_batch": [1],
    "activation_checkpointing": ["none", "full", 3],
    "offload": [(), ("optimizer",), ("activations",)],
    "sync_each_batch": [True, False],
}
pins = st.sampled_from(list(PINS)).flatmap(
    lambda key: st.sampled_from([{}, *({key: value} for value in PINS[key])])
)


@settings(max_examples=20)
@given(open_jobs(("8b", "70b")), pins)
def test_every_suggestion_fits_when_applied(keys, pinned):
    keys |= pinned | {"host_memory": "48GiB", "gpu_type": "rtx-4090"}
    for suggestion in make_plan(Job(**keys)).to_dict()["suggestions"]:
        assert make_plan(Job(**keys | suggestion["change"])).verdict == "fits", suggestion


def test_suggestions_are_the_smallest_and_mark_what_changes_training():
    keys = {"model": "8b", "gpu_type": "rtx-4090", "seq_len": 65536, "host_memory": "20GiB"}
    plan = make_plan(Job(**keys))
    by_key = {next(iter(suggestion.change)): suggestion for suggestion in plan.suggestions}
    assert not plan.fits
    assert {key: by_key[key].changes_training for key in ("seq_len", "gpu_type")} == {
        "seq_len": True,
        "gpu_type": False,
    }
    assert make_plan(Job(**keys | {"seq_len": by_key["seq_len"].change["seq_len"] + 64})).verdict != "fits"
    result = cli("plan", *(word for key, value in keys.items() for word in (f"--{key}", value)))
    assert result.exit_code == 1
    assert "* --seq-len" in result.stdout
