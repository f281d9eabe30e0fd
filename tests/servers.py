"""Stores on loopback. `python tests/servers.py WEED COMMAND...` runs a command beside a SeaweedFS."""

import hashlib
import json
import os
import secrets
import select
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"
S3_PORT, S3_KEY, S3_SECRET = "ETUDE_TEST_S3_PORT", "ETUDE_TEST_S3_KEY", "ETUDE_TEST_S3_SECRET"
BUCKET = "etude-tests"


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def s3_environment(port, key, secret):
    """With these, a client looks for no other host, and for nobody's own credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": HOST,
    }


def s3_client(port, key, secret):
    from s3fs import S3FileSystem

    options = {"skip_instance_cache": True, "use_listings_cache": False}
    return S3FileSystem(endpoint_url=f"http://{HOST}:{port}", key=key, secret=secret, **options)


@contextmanager
def seaweed(program):
    """Yields the variables by which the tests find it."""
    key, secret = "etude", secrets.token_hex(16)
    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory(prefix="seaweed-") as folder, Path(folder, "log").open("w") as log:
        user = {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [user]}))
        options = ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "dir": folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [
            Path(program).absolute(),
            "server",
            *(f"-{name}={value}" for name, value in options.items()),
        ]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            os.environ.update(s3_environment(ports["s3.port"], key, secret))
            if not _takes_objects(server, s3_client(ports["s3.port"], key, secret)):
                sys.exit(f"SeaweedFS did not start:\n{Path(log.name).read_text()[-3000:]}")
            yield {S3_PORT: str(ports["s3.port"]), S3_KEY: key, S3_SECRET: secret}
        finally:
            server.kill()
            server.wait()


def _takes_objects(server, client):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(Exception):
            client.makedirs(BUCKET, exist_ok=True)
            for name in ("first", "second/in/a/folder"):  # a new server holds up an early write for seconds
                client.pipe_file(f"{BUCKET}/{name}", b"ready")
            return True
        time.sleep(0.5)
    return False


@contextmanager
def serving(server):
    server.daemon_threads, server.port = True, server.server_address[1]
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


class Line(socketserver.ThreadingTCPServer):
    """Passes connections on to a port. While it is `cut` it drops them, the open ones too."""

    def __init__(self, target):
        super().__init__((HOST, 0), None)
        self.target, self.cut = target, False

    def finish_request(self, near, _):
        with suppress(OSError), socket.create_connection((HOST, self.target)) as far:
            while not self.cut:
                for end in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := end.recv(2**16)) or self.cut:
                        return
                    (far if end is near else near).sendall(data)


class Web(ThreadingHTTPServer):
    """Serves `files`. If there is a `password`, only to requests that have it in a query or a header."""

    def __init__(self, files, password=None, tags=True):
        super().__init__((HOST, 0), _Handler)
        self.files, self.password, self.tags = files, password, tags
        self.down, self.downloads = False, []

    def answer(self, path, query):
        if path.endswith("/"):
            links = [name for name in self.files if f"/{name}".startswith(path)]
            return "".join(f'<a href="/{name}">{name}</a>' for name in links).encode() or None
        return self.files.get(path[1:])


class Hub(Web):
    """The little of the Hugging Face hub that reading the data set owner/name takes."""

    def answer(self, path, query):
        if path.startswith(files := "/datasets/owner/name/resolve/main/"):
            return self.files.get(path.removeprefix(files))
        if path.startswith(tree := "/api/datasets/owner/name/tree/main"):
            folder = Path(path.removeprefix(tree).strip("/"))
            entries = {parent: None for name in self.files for parent in Path(name).parents[:-1]}
            entries |= {Path(name): content for name, content in self.files.items()}
            listed = [
                {
                    "type": "directory" if content is None else "file",
                    "path": name.as_posix(),
                    "size": len(content or b""),
                    "oid": hashlib.sha1(content or b"").hexdigest(),
                }
                for name, content in entries.items()
                if name.parent == folder or ("recursive=true" in query.lower() and folder in name.parents)
            ]
            return json.dumps(listed).encode() if listed else None
        return b'{"id": "owner/name"}' if path == "/api/datasets/owner/name" else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        if server.down:
            return
        content, status = server.answer(unquote(url.path), url.query), 200
        if server.password and server.password not in url.query + self.headers.get("Authorization", ""):
            content, status = b"", 403
        self.send_response(404 if content is None else status)
        self.send_header("Content-Length", str(len(content or b"")))
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if "owner/name" in url.path else "RepoNotFound")
        elif server.tags:
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.end_headers()
        if content and self.command == "GET":
            server.downloads.append(url.path)
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    with seaweed(sys.argv[1]) as variables:
        sys.exit(subprocess.call(sys.argv[2:], env=os.environ | variables))
