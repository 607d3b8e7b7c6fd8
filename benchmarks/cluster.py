"""A real cluster for a benchmark, and a client that adds nothing to its times."""

import contextlib
import http.client
import json
import ssl

from benchmarks.measuring import scratch
from tests.cluster.lab import Lab
from tests.cluster.standin_ports import Visited


@contextlib.contextmanager
def running_lab():
    with scratch() as directory:
        lab = Lab(directory)
        try:
            lab.up()
            yield lab
        finally:
            lab.down()


def marking(made, marks):
    """That pod, whose first instruction makes a file of its name in `marks`."""
    made["spec"]["volumes"] = [{"name": "marks", "hostPath": {"path": str(marks)}}]
    made["spec"]["containers"][0] |= {
        "command": ["sh", "-c", ": >/marks/$HOSTNAME; trap exit TERM; sleep 100000 & wait"],
        "volumeMounts": [{"name": "marks", "mountPath": "/marks"}],
    }
    return made


class Api:
    """One connection to the lab's API server, as its administrator."""

    def __init__(self, lab, node_pid):
        trust = ssl.create_default_context(cafile=lab.state / "api.crt")
        self._token = (lab.state / "tokens.csv").read_text().partition(",")[0]
        self._connection = http.client.HTTPSConnection("127.0.0.1", context=trust)
        with Visited(f"/proc/{node_pid}/ns/net").entered():
            self._connection.connect()

    def send(self, method, path, body):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        self._connection.request(method, path, json.dumps(body), headers)
        answer = self._connection.getresponse()
        content = answer.read()
        assert answer.status < 300, content
