"""A web server on the loopback address that can be made to misbehave."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import xxhash


@dataclass
class Site:
    address: str = ""
    #: By path with its query.
    files: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    #: For a path, after how many bytes each of its next answers breaks off.
    cuts: dict = field(default_factory=dict)
    #: For a path, the statuses of its next answers. None hangs up without one.
    failures: dict = field(default_factory=dict)
    authorization: str | None = None
    ranges: bool = True
    #: The path and Range of each request.
    asked: list = field(default_factory=list)
    request_headers: list = field(default_factory=list)


@contextmanager
def serving():
    site = Site()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            site.asked.append((self.path, self.headers["Range"]))
            site.request_headers.append(self.headers)
            if site.failures.get(self.path):
                status = site.failures[self.path].pop(0)
                if status:
                    self.send_response(status)
                    for name, value in site.headers.get(self.path, {}).items():
                        self.send_header(name, value)
                    self.end_headers()
                return None
            if site.authorization not in (None, self.headers["Authorization"]):
                return self.send_error(401)
            if self.path not in site.files:
                return self.send_error(404)
            whole = site.files[self.path]
            tag = xxhash.xxh64_hexdigest(whole)
            ranged = site.ranges and self.headers["If-Range"] in (None, tag)
            start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and ranged else 0
            if start and start >= len(whole):
                return self.send_error(416)
            self.send_response(206 if start else 200)
            headers = {"Content-Length": len(whole) - start, "ETag": tag}
            for name, value in (headers | site.headers.get(self.path, {})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "HEAD":
                return None
            cut = site.cuts[self.path].pop(0) if site.cuts.get(self.path) else None
            return self.wfile.write(whole[start:][:cut])

        do_HEAD = do_GET

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *details: None  # A client may hang up once it has the headers.
        site.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            server.shutdown()
