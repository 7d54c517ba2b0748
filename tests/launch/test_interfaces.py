"""Which network interface gloo is given."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.launch.command import launch_variables
from ckptlaunch.launch.nodes import Node

# These addresses are only compared. Nothing connects to them.
ADDRESSES = {"lo": "127.0.0.1", "docker0": "203.0.113.1", "ib0": "192.0.2.8"}


@pytest.fixture
def interface(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)

    def chosen(main, own_address="127.0.1.1", interfaces=ADDRESSES, strategy="fsdp", nodes=2):
        entries = {
            name: [SimpleNamespace(family=socket.AF_INET, address=ADDRESSES[name], netmask="255.255.255.0")]
            for name in interfaces
        }
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
        monkeypatch.setattr(socket, "gethostname", lambda: own_address)
        plan = make_plan(Job(model="1b", gpu_type="h100", gpus=4, nodes=nodes, strategy=strategy))
        variable = launch_variables(plan.spec, Node(total=nodes, address=main)).get("GLOO_SOCKET_IFNAME")
        return variable and variable.value

    return chosen


def test_fsdp_on_one_machine_uses_loopback(interface):
    assert interface("127.0.0.1", nodes=1) == "lo"


def test_a_node_whose_name_is_a_loopback_address_uses_the_network_of_node_0(interface):
    assert interface("192.0.2.7") == "ib0"


def test_the_only_interface_is_taken_and_one_of_several_is_not_guessed(interface):
    assert interface("198.51.100.7", interfaces=("lo", "ib0")) == "ib0"
    assert interface("198.51.100.7") is None


def test_nothing_is_set_where_gloo_is_right_or_unused_or_the_user_has_chosen(interface, monkeypatch):
    assert interface("192.0.2.7", own_address="192.0.2.8") is None
    assert interface("192.0.2.7", strategy="ddp") is None
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth9")
    assert interface("192.0.2.7") is None
