"""A stand-in for the Hugging Face hub, on loopback: as much of its API as uploads and downloads take."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from servers import HOST, serving

WRITER, READER = "hf_WritesToTheStandIn", "hf_ReadsFromTheStandIn"  # the tokens of the user `ada`
SIGNATURE = "signature=LetsAnyoneWrite"
_LARGE = (".safetensors", ".gguf", ".onnx")
_PART_BYTES = 50_000
_REPOSITORY = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repository:
    private: bool = True
    files: dict = field(default_factory=lambda: {".gitattributes": b"*.safetensors filter=lfs\n"})
    commits: int = 0  # those that came through the API

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Refusal(Exception):
    """Its arguments are a status, a message, and any code that the client knows the error by."""


class StandInHub(ThreadingHTTPServer):
    """`before` has functions to call first, by the name of a route. One may raise `Refusal`."""

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_address[1]}"
        self.repositories, self.before, self.calls = {}, {}, []
        self.parts, self.large_files = {}, {}

    def publish(self, name, folder):
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        self.repositories[name] = Repository(False, files)


@contextmanager
def stand_in_hub(home):
    """Serve a hub, and point the client at it: that of this process, and those of any that it starts."""
    with serving(StandInHub()) as hub, pytest.MonkeyPatch.context() as patch:
        environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITER, "HF_HOME": home, "NO_PROXY": HOST}
        environment |= {"HF_HUB_CACHE": home / "hub", "HF_HUB_DISABLE_XET": 1, "HF_HUB_OFFLINE": 0}
        for name, value in (environment | {"no_proxy": HOST, "HF_HUB_DISABLE_TELEMETRY": 1}).items():
            patch.setenv(name, str(value))
        patch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        # The client has read the environment already, as it was imported.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN_PATH": str(home / "token")}
        for name, value in (
            settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}
        ).items():
            patch.setattr(constants, name, value)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        patch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # which keeps its endpoint

        def stay_on_loopback(request):
            assert str(request.url).startswith(hub.url + "/"), f"A request left for {request.url.netloc}"

        def guarded_client():
            client = default_client_factory()
            client.event_hooks["request"].insert(0, stay_on_loopback)
            return client

        huggingface_hub.set_client_factory(guarded_client)
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(default_client_factory)


class _Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("whoami", "GET /api/whoami-v2"),
        ("create", "POST /api/repos/create"),
        ("delete", "DELETE /api/repos/delete"),
        ("validate", "POST /api/validate-yaml"),
        ("check", f"GET /api/models/{_REPOSITORY}/auth-check/write"),
        ("info", r"GET /api/models/([\w.-]+(?:/[\w.-]+)?)(?:/revision/\w+)?"),
        ("tree", rf"GET /api/models/{_REPOSITORY}/tree/\w+/?(.*)"),
        ("preupload", f"POST /api/models/{_REPOSITORY}/preupload/main"),
        ("batch", rf"POST /{_REPOSITORY}\.git/info/lfs/objects/batch"),
        ("part", r"PUT /storage/(\w+)/(\d+)"),
        ("complete", r"POST /storage/(\w+)"),
        ("commit", f"POST /api/models/{_REPOSITORY}/commit/main"),
        ("download", rf"(?:GET|HEAD) /{_REPOSITORY}/resolve/\w+/(.+)"),
    )

    def do_GET(self):
        self.body, self.extra = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            status, content = 200, self._route(f"{self.command} {unquote(urlsplit(self.path).path)}")
        except Refusal as refusal:
            status, message, *code = refusal.args
            content = {"error": message}
            self.extra |= {"X-Error-Message": message} | ({"X-Error-Code": code[0]} if code else {})
        if not isinstance(content, bytes):
            content, self.extra["Content-Type"] = json.dumps(content).encode(), "application/json"
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def _route(self, request):
        for name, pattern in self.ROUTES:
            if found := re.fullmatch(pattern, request):
                self.server.calls.append(name)
                self.server.before.get(name, lambda: None)()
                return getattr(self, f"_{name}")(*found.groups())
        raise Refusal(404, "No such page")

    def _readable(self, name):
        repository = self.server.repositories.get(name)
        if repository is None or (repository.private and self.token not in (WRITER, READER)):
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return repository

    def _may_write(self, name):
        if self.token != WRITER or not name.startswith("ada/"):
            raise Refusal(403, "You have no right to write under this namespace")

    def _whoami(self):
        if self.token not in (WRITER, READER):
            raise Refusal(401, "Invalid credentials in Authorization header")
        return {"name": "ada"}

    def _create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        self._may_write(name)
        if name in self.server.repositories:
            raise Refusal(409, "You already created this model repo")
        self.server.repositories[name] = Repository(
            asked.get("private", asked.get("visibility") == "private")
        )
        return {"url": f"{self.server.url}/{name}"}

    def _delete(self):
        asked = json.loads(self.body)
        del self.server.repositories[f"{asked['organization']}/{asked['name']}"]
        return {}

    def _validate(self):
        huggingface_hub.ModelCard(json.loads(self.body)["content"])
        return {}

    def _check(self, name):
        self._readable(name)
        self._may_write(name)
        return {}

    def _info(self, name):
        repository = self._readable(name)
        siblings = [{"rfilename": file} for file in repository.files]
        return {"id": name, "private": repository.private, "sha": repository.sha, "siblings": siblings}

    def _tree(self, name, folder):
        files = {path: data for path, data in self._readable(name).files.items() if path.startswith(folder)}
        if not files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]

    def _preupload(self, name):
        self._check(name)
        asked = json.loads(self.body)
        ignored = asked.get("gitIgnore") or self._readable(name).files.get(".gitignore", b"").decode()
        return {
            "files": [
                {
                    "path": file["path"],
                    "uploadMode": "lfs" if file["path"].endswith(_LARGE) else "regular",
                    "shouldIgnore": any(fnmatch(file["path"], line) for line in ignored.splitlines()),
                }
                for file in asked["files"]
            ]
        }

    def _batch(self, name):
        """Git LFS: a file that the hub lacks is sent in parts, each to a signed URL."""
        self._check(name)
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.large_files:
                url, starts = f"{self.server.url}/storage/{each['oid']}", range(0, each["size"], _PART_BYTES)
                parts = {str(number): f"{url}/{number}?{SIGNATURE}" for number in range(1, len(starts) + 1)}
                each["actions"] = {"upload": {"href": url, "header": {"chunk_size": _PART_BYTES} | parts}}
        return {"transfer": "multipart", "objects": objects}

    def _part(self, oid, number):
        self.server.parts[oid, int(number)], self.extra["ETag"] = self.body, number
        return b""

    def _complete(self, oid):
        data = b"".join(self.server.parts[oid, part["partNumber"]] for part in json.loads(self.body)["parts"])
        if hashlib.sha256(data).hexdigest() != oid:
            raise Refusal(400, "The parts are not those of the file")
        self.server.large_files[oid] = data
        return {}

    def _commit(self, name):
        self._check(name)
        repository = self._readable(name)
        header, *changes = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repository.sha) != repository.sha:
            raise Refusal(412, "A commit has happened since")
        for change in changes:
            kind, value = change["key"], change["value"]
            if kind == "deletedFile":
                del repository.files[value["path"]]
            elif kind == "lfsFile":
                repository.files[value["path"]] = self.server.large_files[value["oid"]]
            else:
                repository.files[value["path"]] = base64.b64decode(value["content"])
        repository.commits += 1
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repository.sha}", "commitOid": repository.sha}

    def _download(self, name, file):
        repository = self._readable(name)
        self.extra["X-Repo-Commit"] = repository.sha
        if file not in repository.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.extra["ETag"] = hashlib.sha1(repository.files[file]).hexdigest()
        return repository.files[file]
