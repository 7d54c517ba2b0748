"""`make presets`: render each preset's files again. The tests compare against the same function."""

from ckptlaunch import render_files
from ckptlaunch.common.tested import TESTED
from ckptlaunch.job.job_files import data_folder, preset_names, read_preset
from ckptlaunch.job.origin import Origin
from ckptlaunch.launch.folder import write_folder
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import Request


def preset_plan(name):
    """For the tested library versions, whatever is installed."""
    preset = Layer(Origin.PRESET, read_preset(name) | {"versions": TESTED})
    return plan_request(Request(layers=(preset,)))


if __name__ == "__main__":
    for preset in preset_names():
        write_folder(data_folder("presets") / preset, render_files(preset_plan(preset)), overwrite=True)
