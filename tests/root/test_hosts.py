"""Two hosts, as network namespaces with a cable between them."""

import os
import re

import pytest

from tests.jobs import FOR_EVER, PIPEWRIGHT, TRAINER, TWO_BY_TWO, Job, launchers, succeed

HOSTS = [f"pipewright-{os.getpid()}-{index}" for index in range(2)]


def on(host):
    return ("ip", "netns", "exec", HOSTS[host])


def node(host):
    return (
        *on(host),
        PIPEWRIGHT,
        "launch",
        "-n=2",
        "--nodes=2",
        f"--node-rank={host}",
        "--rendezvous=192.0.2.1:29400",
        TRAINER,
    )


@pytest.fixture(autouse=True)
def hosts():
    for name in HOSTS:
        succeed("ip", "netns", "add", name)
    succeed(*on(0), "ip", "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", HOSTS[1])
    for host in range(2):
        succeed(*on(host), "ip", "address", "add", f"192.0.2.{host + 1}/24", "dev", "cable")
        for link in ("lo", "cable"):
            succeed(*on(host), "ip", "link", "set", link, "up")
    yield
    for name in HOSTS:
        succeed("ip", "netns", "delete", name)


def cable_bytes():
    return sum(int(succeed(*on(0), "cat", f"/sys/class/net/cable/statistics/{way}_bytes").out) for way in ("rx", "tx"))


def bytes_a_step(placement, rows, width):
    """Two runs of different lengths, so that what a start sends cancels out."""
    totals = []
    for steps in (2, 12):
        flags = (
            f"{TWO_BY_TWO},pipeline=interleaved,placement_strategy={placement}",
            f"--rows={rows}",
            f"--width={width}",
            f"--steps={steps}",
        )
        before = cable_bytes()
        with Job(*node(0), *flags) as first:
            succeed(*node(1), *flags)
            assert first.finish().losses == pytest.approx(succeed(*launchers(4)["pipewright"], TRAINER, *flags).losses)
        totals.append(cable_bytes() - before)
    return (totals[1] - totals[0]) / 10


def test_cluster_keeps_activations_inside_a_host_and_spread_keeps_gradients():
    activations = 2 * 32768 * 16 * 4  # there and back
    gradients = 2 * 8 * 256 * 256 * 4  # each way
    many_rows = {placement: bytes_a_step(placement, 32768, 16) for placement in ("cluster", "spread")}
    many_weights = {placement: bytes_a_step(placement, 4, 256) for placement in ("cluster", "spread")}
    print(f"bytes a step on the cable: {many_rows=} {many_weights=}")
    assert many_rows["cluster"] < activations / 20 < activations <= many_rows["spread"]
    assert many_weights["spread"] < gradients / 20 < gradients <= many_weights["cluster"]


def test_it_listens_on_the_cable_alone():
    with Job(*node(0), FOR_EVER) as first, Job(*node(1), FOR_EVER):
        first.await_output("loss")
        for host in range(2):
            sockets = succeed(*on(host), "ss", "--listening", "--tcp", "--numeric", "--no-header").out.splitlines()
            assert {line.split()[3].rpartition(":")[0] for line in sockets} == {f"192.0.2.{host + 1}"}


@pytest.mark.parametrize("phase", ["rendezvous", "planning", "forward", "backward", "reducing", "saving"])
def test_a_cut_cable_ends_both_hosts_and_names_a_rank_beyond_it(tmp_path, phase):
    flags = (
        TWO_BY_TWO,
        FOR_EVER,
        f"--folder={tmp_path}",
        "--victim=2",
        f"--phase={phase}",
        "--fault=ip link set cable down",
    )
    with Job(*node(0), *flags) as first, Job(*node(1), *flags) as second:
        near, far = first.finish(), second.finish()
    for outcome in (near, far):
        assert outcome.status != 0
        assert re.match(r"pipewright: rank [23] on .*(cut off|network is cut)", outcome.last_words)
        print(f"{phase}: {outcome.seconds_after_fault(far):.1f} s")
        assert outcome.seconds_after_fault(far) < 30
