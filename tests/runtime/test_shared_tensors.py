"""Sharing never changes a tensor, and leaves nothing behind."""

import errno
import os
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptlaunch.runtime.shared_tensors import SharedTensors, can_share

pytestmark = pytest.mark.skipif(not can_share(), reason="needs files in memory")


def open_files():
    """The inodes of the files in memory that this process has open."""
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return {link.stat().st_ino for link in links if "memfd:ckptlaunch" in str(link.readlink())}


def weight():
    return torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.fixture
def node():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield SharedTensors()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_equal_tensors_lie_in_one_file_and_a_write_stays_private(node):
    first, second = weight(), weight()
    node.share("w", first)
    node.share("w", second)
    assert len(open_files()) == 1
    first.zero_()
    assert torch.equal(second, weight())
    del first, second
    assert not open_files()


def test_a_tensor_that_differs_only_at_its_end_keeps_its_own_values(node):
    first, second = weight(), weight()
    second[-1, -1] = 7
    node.share("w", first)
    node.share("w", second)
    assert torch.equal(first, weight())
    assert second[-1, -1] == 7


def test_a_tensor_that_is_mapped_from_its_checkpoint_is_not_copied(node, tmp_path):
    save_file({"w": weight()}, tmp_path / "w.safetensors")
    mapped = load_file(tmp_path / "w.safetensors")["w"]
    node.share("w", mapped)
    assert not open_files()


def test_with_too_few_descriptors_the_tensor_stays_whole_and_the_reason_is_kept(node):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))
    own = weight()
    node.share("w", own)
    assert os.strerror(errno.EINVAL) in node.failure
    assert torch.equal(own, weight())
    assert not open_files()
