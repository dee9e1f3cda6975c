"""A stand-in for the Hugging Face hub, on this machine: it lists and serves the files that it is given."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)/(tree|resolve)/([^/]+)/?(.*)")


@contextmanager
def hub(repositories):
    """`repositories` maps "owner/name@revision" to its files, each a name and a local path. Gives the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            found = _ROUTE.fullmatch(urlsplit(self.path).path)
            repository, action, revision, name = map(unquote, found.groups()) if found else ("", "", "", "")
            files = repositories.get(f"{repository}@{revision}")
            if files is None or (action == "resolve" and name not in files):
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound" if files is None else "EntryNotFound"})
            if action == "tree":
                listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
                return self.answer(200, json.dumps(listing).encode(), {})
            body, commit = Path(files[name]).read_bytes(), hashlib.sha1(revision.encode()).hexdigest()
            self.answer(200, body, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
