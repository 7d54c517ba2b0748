"""`python -m ckptlaunch.rehearsal.child FOLDER SCRIPT ARGS...`, as `rehearsal/child_process.py` starts it.

FOLDER is a `Scratch`. The process contains itself first, and only then imports the libraries and runs the script.
"""

import faulthandler
import json
import sys
from pathlib import Path

from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.rehearsal.child.parent import Parent
from ckptlaunch.rehearsal.containment.levels import Containment, contain
from ckptlaunch.rehearsal.containment.scratch import Scratch


def main(scratch: Scratch, words: list[str]) -> None:
    faulthandler.enable()
    request = json.loads(scratch.request.read_text(encoding="utf-8"))
    parent = Parent(scratch)
    try:
        parent.containment, view = contain(scratch, words, request["most_memory"])
        if parent.containment is Containment.NONE and not request["may_be_unprotected"]:
            parent.end(failure="unprotected")
        parent.say(parent.containment.announcement)
        parent.leave_nothing_running()
        from ckptlaunch.rehearsal.child.script_run import rehearse

        rehearse(request, words, parent, scratch, view)
    except MissingNameError as error:
        parent.end(failure="library", detail=str(error))


if __name__ == "__main__":
    main(Scratch(Path(sys.argv[1])), sys.argv[2:])
