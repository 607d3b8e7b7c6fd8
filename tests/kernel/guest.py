"""Runs in the guest: the embedded kubelet and runtime, and the agent. `node.py` is the other end.

Each line on the third serial port is a call of one of `Guest`'s methods, and gets one line back.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import traceback
import tty
import urllib.error
import urllib.request

import msgspec

from hardpoint.clients.proto.deviceplugin_pb2 import Empty
from hardpoint.kubelet.deviceplugin.server import DEVICE_PLUGIN
from hardpoint.testing import AdmissionError, Kubelet
from tests.container_runtime import FakeRuntime


class Guest:
    def __init__(self, kubelet, runtime):
        self._runtime = runtime
        self._kubelet = kubelet
        self._agent = None

    async def start_agent(self, log, flags):
        with open(log, "ab") as output:
            command = [sys.executable, "-m", "hardpoint", "agent", *flags]
            self._agent = subprocess.Popen(command, stdout=output, stderr=output)

    async def stop_agent(self, how):
        self._agent.send_signal(signal.Signals(how))
        return await asyncio.to_thread(self._agent.wait)

    async def state(self):
        kubelet = self._kubelet
        return {
            "devices": kubelet.devices,
            "pods": kubelet.pods,
            "registrations": kubelet.registrations,
            "running": bool(self._agent) and self._agent.poll() is None,
        }

    async def admit(self, pod, resource, count):
        return await self._kubelet.admit(pod, resource, count)

    async def allocate(self, resource, ids):
        return await self._kubelet.allocate(resource, ids)

    async def numa_nodes(self, resource):
        lists = DEVICE_PLUGIN.stream(self._kubelet._plugins[resource][0], "ListAndWatch", Empty())
        async with contextlib.aclosing(lists):
            return {each.ID: [it.ID for it in each.topology.nodes] for each in (await anext(lists)).devices}

    async def run_sandbox(self, pod, netns):
        self._runtime.run(pod, netns)

    async def delete(self, pod):
        self._runtime.remove(pod)
        self._kubelet.delete(pod)

    async def restart_kubelet(self):
        await self._kubelet.restart()

    async def http_get(self, path):
        def get():
            try:
                with urllib.request.urlopen(f"http://127.0.0.1:8080{path}", timeout=60) as response:
                    return response.status, response.read().decode()
            except urllib.error.HTTPError as error:
                return error.code, error.read().decode()
            except OSError:
                return 0, ""

        return await asyncio.to_thread(get)


async def answer_calls(guest):
    port = os.open("/dev/ttyS2", os.O_RDWR | os.O_NOCTTY)
    tty.setraw(port)
    with open(port, "rb") as calls, open(port, "wb", closefd=False) as replies:
        reply = {"number": 0, "result": None}
        while True:
            replies.write(msgspec.json.encode(reply) + b"\n")
            replies.flush()
            number, name, *args = json.loads(await asyncio.to_thread(calls.readline))
            reply = {"number": number}
            try:
                reply["result"] = await getattr(guest, name)(*args)
            except AdmissionError as error:
                reply["refused"] = str(error)
            except Exception:
                reply["error"] = traceback.format_exc()


async def serve():
    async with Kubelet("/var/lib/kubelet") as kubelet:
        runtime = FakeRuntime(kubelet.root / "cri.sock")
        await runtime.listener.bind()
        await answer_calls(Guest(kubelet, runtime))


if __name__ == "__main__":
    asyncio.run(serve())
