"""A loopback TCP relay that makes a server feel remote.

It delays the start of each reply and caps each direction of each connection. It knows nothing of
HTTP, so TLS passes through, and it moves bytes with `splice` to leave the processor to the clients.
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


def _pump(source, target, awaiting_reply, is_reply):
    outlet, inlet = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, _STEP)
    free_at = 0.0
    with suppress(OSError):
        while count := os.splice(source.fileno(), inlet, _STEP):
            if not is_reply:
                awaiting_reply.set()
            elif awaiting_reply.is_set():
                time.sleep(REPLY_DELAY)
                awaiting_reply.clear()
            # A late wake-up is made good, but an idle connection saves up no credit.
            free_at = max(free_at, time.monotonic() - 0.005) + count / BYTES_PER_SECOND
            time.sleep(max(0, free_at - time.monotonic()))
            while count:
                count -= os.splice(outlet, target.fileno(), count)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)


def _relay(client, upstream_port):
    with client, socket.create_connection(("127.0.0.1", upstream_port)) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        awaiting_reply = threading.Event()
        requests = threading.Thread(target=_pump, args=(client, server, awaiting_reply, False))
        requests.start()
        _pump(server, client, awaiting_reply, True)
        requests.join()


def main(upstream_port):
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=(client, upstream_port), daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv[1]))
