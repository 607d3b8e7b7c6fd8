"""The real agent, while the embedded kubelet restarts and agents replace one another."""

import asyncio
import contextlib
import signal
import socket

from hardpoint.clients.grpc import Listener, dial
from hardpoint.clients.podresources import POD_RESOURCES
from hardpoint.clients.proto.podresources_pb2 import ListPodResourcesRequest
from hardpoint.testing import AdmissionError, simulate
from tests.soak.support import COUNTING_AGENT, WIDGET, WIDGETS, Usage, tasks_and_objects
from tests.support import eventually, http_get, metric

NITRO = "aws.ec2.nitro/nitro_enclaves"


async def restart_somehow(kubelet, dice):
    """The pauses land each step before, in or after the agent's bind and Register."""
    for _ in range(dice.choice([1, 1, 2, 3])):
        await asyncio.sleep(dice.uniform(0, 0.012))
        await kubelet.stop()
        if dice.random() < 0.5:  # it was killed, so its socket stays and refuses
            with socket.socket(socket.AF_UNIX) as dead:
                dead.bind(str(kubelet.plugin_directory / "kubelet.sock"))
        await asyncio.sleep(dice.choice([0, 0, dice.uniform(0, 0.03)]))
        await kubelet.start()


async def test_kubelet_restarts_leak_nothing(soak, host, kubelet, start_agent, widgets):
    simulate(host.root, "nitro")
    agent = await start_agent(config=WIDGETS, command=COUNTING_AGENT)
    await kubelet.until_allocatable(WIDGET, 4)

    async def restarts(count):
        for _ in range(count):
            widgets.toggle(soak.random.randrange(1, 8))
            await restart_somehow(kubelet, soak.random)
            widgets.note_new_kubelet()
            await soak.calm(lambda: widgets.are_advertised() and kubelet.allocatable(NITRO) == 4)
            await widgets.change_holders()

    await restarts(soak.pick(10, 100))  # fills the caches
    (tasks, objects), before = await tasks_and_objects(agent), Usage.of(agent.process.pid)
    await restarts(soak.pick(30, 1000))

    async def is_flat():
        tasks_now, objects_now = await tasks_and_objects(agent)
        usage = Usage.of(agent.process.pid)
        soak.figures = [
            f"{before}, {tasks} tasks, {objects} objects; then {usage}, {tasks_now}, {objects_now}"
        ]
        print(*soak.figures)
        return usage.is_flat_since(before) and tasks_now <= tasks + 2 and objects_now <= objects + 1000

    await eventually(is_flat, timeout=10)
    assert len(list(kubelet.plugin_directory.glob("hardpoint-*"))) == 2
    assert "registering failed" not in agent.log()


async def test_upgrades_overlap_while_the_kubelet_restarts(soak, kubelet, start_agent, widgets):
    async def ready_agent():
        agent = await start_agent(config=WIDGETS)
        await eventually(lambda: metric(agent.port, "hardpoint_registrations_total", resource=WIDGET))
        return agent

    async def serves():
        try:
            return widgets.are_advertised() and await kubelet.allocate(WIDGET, [])
        except AdmissionError:
            return False

    agents = [await ready_agent()]
    for _ in range(soak.pick(2, 40)):
        agents.append(await ready_agent())
        for _ in range(soak.random.randrange(3)):
            await restart_somehow(kubelet, soak.random)
            widgets.note_new_kubelet()
        widgets.toggle(soak.random.randrange(1, 8))
        await asyncio.sleep(soak.random.choice([0, 0.01, 0.2]))
        leaver = agents.pop(soak.random.randrange(2))
        await leaver.stop(soak.random.choice([signal.SIGTERM, signal.SIGKILL]))
        await soak.calm(serves)
        await widgets.change_holders()
        await eventually(lambda: http_get(agents[0].port, "/readyz")[0] == 200)


async def test_a_plugin_that_registers_and_is_gone_at_once_is_noticed(soak, kubelet, start_agent, widgets):
    """The kubelet leaves our stream open, yet forgets the resource when the newer one ends."""
    await start_agent(config=WIDGETS)
    await kubelet.until_allocatable(WIDGET, 4)
    (ours,) = kubelet.plugin_directory.glob("hardpoint-*")
    for _ in range(soak.pick(1, 20)):
        before = len(kubelet.registrations)
        with socket.socket(socket.AF_UNIX) as never_heard:
            never_heard.bind(f"{str(ours).rpartition('-')[0]}-other{before}.sock")
        await soak.calm(lambda n=before: len(kubelet.registrations) > n and widgets.are_advertised())


async def test_a_stop_is_not_lost_when_the_kubelet_dies_at_the_same_moment(kubelet):
    """As when a node shuts down. The poller takes an RpcError as a reason to try again."""
    asked = asyncio.Event()

    async def never_answer(_):
        asked.set()
        await asyncio.Future()

    listener = await Listener(kubelet.root / "mute.sock", POD_RESOURCES.routes(List=never_answer)).bind()
    with contextlib.closing(listener), dial(listener.path) as channel:
        polling = asyncio.create_task(POD_RESOURCES.call(channel, "List", ListPodResourcesRequest(), 5))
        await asked.wait()
        polling.cancel()
        channel.close()
        await asyncio.wait([polling])
    assert polling.cancelled()
