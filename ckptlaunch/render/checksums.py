"""launch.sh ends with a checksum of each file, so that a later write can tell which the user has edited."""

import re
import zlib
from collections.abc import Mapping

_HEADING = "\n# Checksums, so that ckptlaunch never overwrites a file that you have edited.\n"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def with_checksums(files: Mapping[str, str]) -> dict[str, str]:
    """The files, with the checksum of each added to the end of launch.sh."""
    lines = "".join(f"#   {name} {_checksum(text)}\n" for name, text in sorted(files.items()))
    return {**files, "launch.sh": files["launch.sh"] + _HEADING + lines}


def listed(launch_script: str) -> dict[str, str]:
    """The checksums at the end of a launch.sh, by file name."""
    _, _, below_the_heading = launch_script.partition(_HEADING)
    return dict(re.findall(r"(?m)^#   ([\w.]+) ([0-9a-f]{8})$", below_the_heading))


def without_checksums(launch_script: str) -> str:
    return re.sub(re.escape(_HEADING) + r"(#   [\w.]+ [0-9a-f]{8}\n)*\Z", "", launch_script)


def is_as_written(name: str, text: str, launch_script: str) -> bool:
    """Whether a file's text has the checksum that `launch_script` lists for its name."""
    if name == "launch.sh":
        text = without_checksums(text)
    return listed(launch_script).get(name) == _checksum(text)
