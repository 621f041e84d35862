"""Stands between a prefill worker and the others, so that a test can step into a hand-off."""

import select
import socket
import socketserver
import threading
from contextlib import suppress

from local_cluster import HOST

# A trap springs when this much of an answer has passed, which is inside the state's first page.
PASSED = 5000


class Relay(socketserver.ThreadingTCPServer):
    """`traps` may be shared. The next fetch takes one, calls it with the worker and the next bytes of state,
    and gets what it returns in their place. `None` ends the connection, and nothing at all stalls it."""

    daemon_threads = True

    def __init__(self, worker, traps):
        super().__init__((HOST, 0), Connection)
        self.worker, self.traps, self.url = worker, traps, f"http://{HOST}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        relay, near = self.server, self.request
        with suppress(OSError), socket.create_connection((HOST, relay.worker.port)) as far:
            trap, passed, ends = None, 0, [near, far]
            while True:
                source = select.select(ends, [], [])[0][0]
                data = source.recv(PASSED - passed if trap and passed < PASSED else 1 << 16)
                if not data:
                    return
                if source is near:
                    if data.startswith(b"GET /handoff/") and relay.traps:
                        trap = relay.traps.pop()
                    far.sendall(data)
                    continue
                if trap and passed >= PASSED:
                    data, trap = trap(relay.worker, data), None
                    if data is None:
                        return
                    ends = ends if data else [near]
                near.sendall(data)
                passed += len(data)
