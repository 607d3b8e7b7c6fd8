"""The embedded kubelet has the habits of the real one that an agent can trip over."""

import asyncio
import contextlib

import pytest

from hardpoint.clients.checkpoint import CHECKPOINT, read_checkpoint
from hardpoint.clients.grpc import RpcError
from hardpoint.testing import AdmissionError
from tests.old_plugin import OldPlugin
from tests.support import eventually

ONE, TWO = "example.com/one", "example.com/two"


@pytest.fixture
async def plugins(kubelet):
    async with (
        OldPlugin(kubelet.plugin_directory, "one.sock", ONE, ["a"]) as one,
        OldPlugin(kubelet.plugin_directory, "two.sock", TWO, ["b"]) as two,
    ):
        await kubelet.until(lambda: kubelet.allocatable(ONE) and kubelet.allocatable(TWO))
        yield one, two


def recorded(kubelet):
    return [(entry.pod_uid, entry.resource_name) for entry in read_checkpoint(kubelet.plugin_directory)]


async def test_any_plugins_list_rewrites_the_checkpoint(kubelet, plugins):
    checkpoint = kubelet.plugin_directory / CHECKPOINT
    checkpoint.unlink()
    async with OldPlugin(kubelet.plugin_directory, "other.sock", "example.com/other", []):
        await eventually(checkpoint.exists)
    assert recorded(kubelet) == []


async def test_a_container_is_recorded_once_after_its_last_allocate(kubelet, plugins):
    admitting = asyncio.create_task(kubelet.admit_limits("pod", {ONE: 1, TWO: 1}, pause=0.5))
    await eventually(lambda: kubelet.pods)
    assert (kubelet.pods, recorded(kubelet)) == ({"pod": {ONE: ["a"]}}, [])
    assert (await admitting).keys() == {ONE, TWO}
    assert recorded(kubelet) == [("uid-pod", ONE), ("uid-pod", TWO)]


async def test_a_socket_that_is_still_connected_is_refused_until_a_restart(kubelet):
    async with OldPlugin(kubelet.plugin_directory, "one.sock", ONE, ["a"]) as plugin:
        await kubelet.until_allocatable(ONE, 1)
        with pytest.raises(RpcError, match="already connected"):
            await plugin.register()
    await kubelet.until_allocatable(ONE, 0)
    async with contextlib.AsyncExitStack() as stack:
        successor = OldPlugin(kubelet.plugin_directory, "one.sock", ONE, ["a"])
        stack.push_async_exit(successor)
        with pytest.raises(RpcError, match="already connected"):
            await successor.register()
        await kubelet.restart()
        await successor.register()
        await kubelet.until_allocatable(ONE, 1)


async def test_a_refusal_frees_what_the_pod_had_got(kubelet, plugins):
    with pytest.raises(AdmissionError, match=f"Insufficient {TWO}"):
        await kubelet.admit_limits("greedy", {ONE: 1, TWO: 2})
    await kubelet.admit("next", ONE)
    assert recorded(kubelet) == [("uid-next", ONE)]
