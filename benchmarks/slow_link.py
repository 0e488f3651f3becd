"""A loopback TCP relay that makes a server feel remote.

It delays the start of each reply and caps each direction of each connection. It knows nothing of
HTTP, so TLS passes through, and it moves bytes with `splice` to leave the processor to the clients.
With `shared`, all connections together get the cap of one.
"""

import fcntl
import os
import socket
import sys
import threading
import time
from contextlib import suppress

REPLY_DELAY = 0.030
BYTES_PER_SECOND = 85e6
_STEP = 1 << 20


class _Cap:
    def __init__(self):
        self._lock, self._free_at = threading.Lock(), 0.0

    def wait_for(self, count):
        # A late wake-up is made good, but an idle link saves up no credit.
        with self._lock:
            start = max(self._free_at, time.monotonic() - 0.005)
            self._free_at = free_at = start + count / BYTES_PER_SECOND
        time.sleep(max(0, free_at - time.monotonic()))


def _pump(source, target, awaiting_reply, is_reply, cap):
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _STEP)
    with suppress(OSError):
        while count := os.splice(source.fileno(), inlet, _STEP):
            if not is_reply:
                awaiting_reply.set()
            elif awaiting_reply.is_set():
                time.sleep(REPLY_DELAY)
                awaiting_reply.clear()
            cap.wait_for(count)
            while count:
                count -= os.splice(outlet, target.fileno(), count)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


def _relay(client, upstream_port, cap):
    with client, socket.create_connection(("127.0.0.1", upstream_port)) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        awaiting_reply = threading.Event()
        upwards = client, server, awaiting_reply, False, cap or _Cap()
        requests = threading.Thread(target=_pump, args=upwards)
        requests.start()
        _pump(server, client, awaiting_reply, True, cap or _Cap())
        requests.join()


def main(upstream_port, is_shared):
    cap = _Cap() if is_shared else None
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=(client, upstream_port, cap), daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]), "shared" in sys.argv[2:])
