"""What the command keeps of a rehearsal's output."""

import io
import subprocess
import sys
import tracemalloc

import psutil
import pytest

from ckptlaunch.rehearsal.limits import Watch, read_limits
from ckptlaunch.rehearsal.supervision import supervise


@pytest.mark.parametrize("line_end", ["\\n", "."])
def test_a_gigabyte_of_output_is_held_only_by_its_end(tmp_path, line_end):
    code = f"import os\nfor _ in range(1024): os.write(1, b'x' * 2**20 + b'{line_end}')\nprint('\\nthe end')"
    child = psutil.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True)
    watch = Watch(read_limits(may_be_unprotected=False), tmp_path)
    tracemalloc.start()
    try:
        ending = supervise(child, io.StringIO(), watch, print)
        _, most_held = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ending.last_output.split() == ["the", "end"]
    assert most_held < 2**22
