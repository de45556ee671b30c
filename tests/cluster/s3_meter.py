"""A relay in front of the S3 server that counts the bytes of shards that each rank asks for."""

import re
import socket
import socketserver
import threading
from collections import Counter
from contextlib import suppress

import psutil

_RANGED_GET = re.compile(rb"^GET \S+\.arrow HTTP.*?\r\nRange: bytes=(\d*)-(\d+)", re.DOTALL)


class Meter(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.shard_bytes = upstream, Counter()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.upstream) as server:
            threading.Thread(target=self._answers, args=[server], daemon=True).start()
            rank = None
            while sent := self.request.recv(2**20):
                if asked := _RANGED_GET.match(sent):
                    rank = rank or self._rank()
                    # A range without a start is that many bytes from the end.
                    self.server.shard_bytes[rank] += int(asked[2]) + 1 - int(asked[1] or 1)
                server.sendall(sent)

    def _answers(self, server):
        with suppress(OSError):
            while answer := server.recv(2**20):
                self.request.sendall(answer)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)

    def _rank(self):
        ends = (self.client_address, self.server.server_address)
        pid = next(c.pid for c in psutil.net_connections("tcp4") if (c.laddr, c.raddr) == ends)
        return psutil.Process(pid).environ().get("RANK", "flow")
