"""An FTP server on loopback: a real backend for the generic adapter."""

import logging
import threading
from contextlib import contextmanager

from tests.support.requirements import need_module


@contextmanager
def run_ftp_server(root):
    need_module("pyftpdlib")
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    users, stop = DummyAuthorizer(), threading.Event()
    users.add_user("ada", "password", str(root), perm="elradfmw")
    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    server = FTPServer(
        ("127.0.0.1", 0), type("Handler", (FTPHandler,), {"authorizer": users}), IOLoop()
    )

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"ftp://ada:password@127.0.0.1:{server.address[1]}"
    finally:
        stop.set()
        thread.join()
