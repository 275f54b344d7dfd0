"""A proxy on loopback that adds 1 ms to a round trip: `distance PORT SERVER_PORT`.

It uses threads, because an event loop's timers count in whole milliseconds.
"""

import socket
import sys
import time
from contextlib import suppress
from threading import Thread

LOOPBACK = "127.0.0.1"
ONE_WAY_SECONDS = 0.0005


def carry(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            time.sleep(ONE_WAY_SECONDS)
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def serve(port: int, server_port: int) -> None:
    with socket.create_server((LOOPBACK, port)) as listener:
        while True:
            near, far = listener.accept()[0], socket.create_connection((LOOPBACK, server_port))
            for ends in ((near, far), (far, near)):
                Thread(target=carry, args=ends, daemon=True).start()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
