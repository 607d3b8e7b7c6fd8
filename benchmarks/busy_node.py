"""A network namespace with a link for each virtual function of a simulated host, and many connections.

Run as a program, this holds so many connected sockets until its input ends.
"""

import contextlib
import resource
import socket
import subprocess
import sys

SOCKETS = 50_000
_IN_A_PROCESS = 2_500  # Its limit of descriptors may be as low as 4,096.
_UDP_SHARE = 5  # One socket in so many is UDP's.


@contextlib.contextmanager
def busy_node(host, cards):
    """Puts this thread there. `cards` has each one's interfaces, of which the first gets an address."""
    from tests.cluster.standin_ports import Namespace

    with contextlib.ExitStack() as stack:
        node, far = (stack.enter_context(contextlib.closing(Namespace())) for _ in range(2))
        for number, names in enumerate(cards):
            macs = {name: host.path(f"/sys/class/net/{name}/address").read_text().strip() for name in names}
            to_far = f"netns {far.pid}"
            node.ip(
                *(f"link add {name} address {macs[name]} type veth peer {name} {to_far}" for name in names)
            )
            node.ip(f"link set {names[0]} up", f"address add 198.18.{number}.1/24 dev {names[0]}")
            far.ip(f"link set {names[0]} up")
        for _ in range(SOCKETS // _IN_A_PROCESS):
            command = [*node.prefix, sys.executable, "-IS", __file__, str(_IN_A_PROCESS)]
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert stack.enter_context(holder).stdout.readline()
        with node.entered():
            yield


def _hold(count):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    listener, sockets = socket.create_server(("127.0.0.1", 0)), []
    for _ in range(count // _UDP_SHARE):
        sockets.append(socket.socket(type=socket.SOCK_DGRAM))
        sockets[-1].connect(listener.getsockname())
    while len(sockets) < count:
        sockets += socket.create_connection(listener.getsockname()), listener.accept()[0]
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _hold(int(sys.argv[1]))
