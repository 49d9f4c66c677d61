"""A hub on loopback."""

import hashlib
import itertools
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34
TAGGED = "0ddba11" + "0" * 33
FORBIDDEN = "Your token lacks the permission to read this organisation's models"


class Handler(BaseHTTPRequestHandler):
    """Serves files by name. Like some mirrors, it ignores a Range, and may have no listing."""

    def do_GET(self):
        if (self.path.startswith("/api/") or "Range" in self.headers) and self.is_refused():
            return
        if self.path.startswith("/api/"):
            self.send_listing()
            return
        body, name = self.do_HEAD(), self.path.rpartition("/")[2]
        is_download = "Range" not in self.headers
        if body and is_download:
            self.server.downloaded.append(name)
        with suppress(ConnectionError):
            self.wfile.write(body[:-1])
            if is_download and name.endswith(".safetensors"):
                self.server.flowing.wait()
            self.wfile.write(body[-1:])

    def do_HEAD(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        self.server.asked.append(name)
        commit = {"main": COMMIT, "v1": TAGGED}.get(revision, revision)
        folder, body = self.server.tagged if commit == TAGGED else self.server.folder, b""
        here = {"X-Repo-Commit": commit}
        if repository == "owner/gated":
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif repository == "owner/forbidden":
            status, headers = 403, {"X-Error-Message": FORBIDDEN}
        elif repository != "owner/model":
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif commit not in (COMMIT, TAGGED):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif (folder / name).is_file():
            body = (folder / name).read_bytes()
            status, headers = 200, here | {"ETag": hashlib.sha1(body).hexdigest()}
        else:
            status, headers = 404, self.server.absent and self.server.absent | here
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, str(value))
        self.end_headers()
        return body

    def is_refused(self):
        """Every other request for a header or a listing gets the status `busy`, if that is set."""
        if not self.server.busy or not next(self.server.turns):
            return False
        self.server.refused += 1
        self.send_error(self.server.busy)
        return True

    def send_listing(self):
        folder = self.server.tagged if self.path.endswith("/v1") else self.server.folder
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
        is_listed = self.server.lists and self.path.startswith("/api/models/owner/model")
        body = json.dumps({"id": "owner/model", "siblings": files} if is_listed else {}).encode()
        self.send_response(200 if is_listed else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(folder):
    """`folder` is owner/model, and `tagged` its tag v1. Weights stall while `flowing` is clear."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = server.tagged = folder
        server.asked, server.downloaded, server.flowing = [], [], threading.Event()
        server.absent = {"X-Error-Code": "EntryNotFound"}
        server.lists = False
        server.busy, server.refused, server.turns = None, 0, itertools.cycle([True, False])
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.flowing.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()
