"""An object store on loopback that speaks the part of Google Cloud Storage's JSON API that gcsfs and TensorStore use.

An object appears whole or not at all, and there are no folders. Requests to compose or move are refused.
"""

import base64
import dataclasses
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

_ROUTE = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?/?")
_COPY = re.compile(r"/storage/v1/b/bucket/o/([^/]+)/rewriteTo/b/bucket/o/([^/]+)")


@dataclasses.dataclass
class Object:
    content: bytes
    generation: int
    metadata: dict = dataclasses.field(default_factory=dict)


class Refusal(Exception):
    """Its argument is an HTTP status, or None to hang up."""


class Store(http.server.ThreadingHTTPServer):
    """`before(method, name)` sees each request first, and may raise a `Refusal`."""

    request_queue_size = 256
    bucket = "bucket"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self._generations, self._lock = itertools.count(1), threading.Lock()
        self.reset()

    def reset(self):
        self.objects, self._uploads, self.unsupported = {}, [], []
        self.before = lambda method, name: None
        self.settings = {"name": self.bucket}

    def handle_error(self, request, client_address):
        """Killed clients break their connections, which is no news."""

    def put(self, name, content, metadata=None):
        self.objects[name] = Object(content, next(self._generations), metadata or {})

    def upload(self, folder, prefix):
        for file in folder.iterdir():
            self.put(f"{prefix}/{file.name}", file.read_bytes())

    def download(self, prefix, folder):
        for name in self.names(f"{prefix}/"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.objects[f"{prefix}/{name}"].content)
        return folder

    def names(self, prefix):
        return sorted(name.removeprefix(prefix) for name in list(self.objects) if name.startswith(prefix))

    def answer(self, method, url, headers, body):
        """Gives a status, headers, and bytes or a JSON value."""
        url = urllib.parse.urlsplit(url)
        query = dict(urllib.parse.parse_qsl(url.query))
        if copy := _COPY.fullmatch(url.path):
            source, target = map(urllib.parse.unquote, copy.groups())
            if source not in self.objects:
                raise Refusal(404)
            self.put(target, self.objects[source].content)
            return 200, {}, {"done": True, "resource": self._describe(target)}
        if not (route := _ROUTE.fullmatch(url.path)) or (method != "GET" and not route[3]):
            self.unsupported.append((method, url.path))
            raise Refusal(405)
        if route[2] != self.bucket:
            raise Refusal(404)
        if route[1] == "/upload":
            return self._receive(query, headers, body)
        name = urllib.parse.unquote(route[4] or "")
        self.before(method, name)
        with self._lock:
            if not name:
                return 200, {}, self._list(query) if route[3] else self.settings
            if name not in self.objects:
                raise Refusal(404)
            self._require_generation(name, query)
            if method == "DELETE":
                del self.objects[name]
                return 204, {}, b""
            if method != "GET":
                self.unsupported.append((method, url.path))
                raise Refusal(405)
            return self._send(name, headers) if query.get("alt") == "media" else (200, {}, self._describe(name))

    def _require_generation(self, name, query):
        generation = str(self.objects[name].generation if name in self.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            raise Refusal(412)
        if query.get("ifGenerationNotMatch") == generation:
            raise Refusal(304)

    def _describe(self, name):
        found = self.objects[name]
        return {
            "bucket": self.bucket,
            "name": name,
            "size": str(len(found.content)),
            "generation": str(found.generation),
            "metadata": found.metadata,
            "md5Hash": base64.b64encode(hashlib.md5(found.content).digest()).decode(),
            "updated": "2020-01-01T00:00:00.000Z",  # Nothing may depend on the store's clock.
        }

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for rest in self.names(prefix):
            if query.get("delimiter") and "/" in rest:
                folders.add(f"{prefix}{rest.partition('/')[0]}/")
            elif query.get("startOffset", "") <= prefix + rest < query.get("endOffset", "\U0010ffff"):
                items.append(self._describe(prefix + rest))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _send(self, name, headers):
        content, reply = self.objects[name].content, {"x-goog-generation": self.objects[name].generation}
        if "Range" not in headers:
            return 200, reply, content
        first, last = headers["Range"].removeprefix("bytes=").split("-")
        span = range(len(content))[
            slice(int(first), int(last) + 1 if last else None) if first else slice(-int(last), None)
        ]
        if not span:
            raise Refusal(416)
        reply["Content-Range"] = f"bytes {span[0]}-{span[-1]}/{len(content)}"
        return 206, reply, content[span.start : span.stop]

    def _receive(self, query, headers, body):
        if "upload_id" in query:
            query, received = self._uploads[int(query["upload_id"])]
            received += body
            if headers.get("Content-Range", "").endswith("/*"):
                return 308, {"Range": f"bytes=0-{len(received) - 1}"}, b""
            body = bytes(received)
        elif query["uploadType"] == "resumable":
            with self._lock:
                self._uploads.append((query | json.loads(body), bytearray()))
                path = f"/upload/storage/v1/b/{self.bucket}/o?upload_id={len(self._uploads) - 1}"
            return 200, {"Location": f"http://{self.address}{path}"}, b""
        elif query["uploadType"] == "multipart":
            parts = body.split(b"\n--" + headers.get_boundary().encode())
            description, body = (part.partition(b"\n\n")[2] for part in parts[:2])
            query |= json.loads(description)
        self.before("PUT", query["name"])
        with self._lock:
            self._require_generation(query["name"], query)
            self.put(query["name"], body, query.get("metadata"))
            return 200, {}, self._describe(query["name"])


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        try:
            if len(body) < length:
                raise Refusal(None)
            status, headers, content = self.server.answer(self.command, self.path, self.headers, body)
        except Refusal as refusal:
            if (status := refusal.args[0]) is None:
                self.close_connection = True
                return
            error = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
            headers, content = {}, b"" if status == 304 else error
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def log_message(self, *_):
        pass
