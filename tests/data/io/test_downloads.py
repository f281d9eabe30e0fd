"""Data at URLs, and the credentials in those."""

import base64
import errno
import gzip
import json
import os
import shutil
import sys
import threading
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import etude
from etude.config.settings import build_config
from etude.data.io.downloads import download_scope, to_local_path
from etude.data.io.sources import find_files, list_files
from etude.errors import ConfigError, DataError
from etude.utils import remote_fs
from etude.utils.urls import redact, restore_credentials, strip_credentials

import support
import task_rows
import tones
from servers import HOST, Hub, Web, serving
from support import assert_same_bytes, train, words, write

SECRET = "hunter2-never-stored"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setenv("ETUDE_CACHE", str(Path("cache").absolute()))
    monkeypatch.setenv("no_proxy", HOST)


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    for name in (memory := fsspec.filesystem("memory")).find(url):
        memory.rm_file(name)


def put(bucket, source):
    source = Path(source)
    for path in [source] if source.is_file() else filter(Path.is_file, source.rglob("*")):
        name = path.relative_to(source.parent).as_posix()
        fsspec.filesystem("memory").pipe_file(f"{bucket}/{name}", path.read_bytes())
    return f"{bucket}/{source.name}"


def fetched(url):
    with download_scope():
        return to_local_path(url, "DATA").read_bytes()


def holding(secret, folder="."):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return [path for path in files if secret in str(path) or secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("s3://KEY:se/cr+et@bucket/a.txt", "s3://bucket/a.txt"),
        ("sftp://ann:p@ss:word@host:22/a@b.txt", "sftp://host:22/a@b.txt"),
        ("https://token@host/a.csv?X-Amz-Signature=abc&id=7&whatever=abc", "https://host/a.csv?id=7"),
        ("az://box/a.txt?sv=1&sig=abc", "az://box/a.txt"),
        ("zip://*.txt::https://ann:word@host/a.zip?abc", "zip://*.txt::https://host/a.zip"),
        ("s3://bucket/part-?.txt", None),
        ("http://[::1]:9000/a@b.txt", None),
        ("hf://datasets/owner/name@v2/train.csv", None),
        ("abfs://box@account.dfs.core.windows.net/a.txt", None),
    ],
)
def test_credentials_are_divided_from_a_url(typed, stored):
    config = build_config(
        {"data.train": typed, "checkpoint.mirror": typed, "phases": [{"data.train": typed}]}
    )
    kept = [config.data.train[0].path, config.checkpoint.mirror, config.phases[0]["data.train"]]
    assert kept == [stored or typed] * 3
    assert restore_credentials(strip_credentials(typed)) == typed
    assert redact(f"[{typed},{typed}]") == f"[{stored or typed},{stored or typed}]"
    assert redact(f"Cannot get '{typed}'.") == f"Cannot get '{stored or typed}'."


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": "https://host/get?n=1", "data.valid": "https://host/get?n=2"}, "cannot tell apart"),
        ({"out": "s3://bucket/run"}, "use checkpoint.mirror"),
        ({"data.cache": "s3://bucket/cache"}, "a folder on this machine"),
    ],
)
def test_urls_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_config(settings)


@pytest.mark.parametrize("pattern", ["", "/", "/*.txt", "/**/*.txt", "/de*", "/a b.txt", "/deep/c?.txt.gz"])
def test_a_url_comes_to_the_files_that_a_path_would(bucket, pattern):
    for name in ("a b.txt", "Юг.txt", ".hidden.txt", "deep/er/b.txt", "run/etude-run.json", "run/log.txt"):
        write(f"corpus/{name}", name)
    write("corpus/deep/c1.txt.gz", gzip.compress(b"packed"))
    here = list_files(str(Path("corpus").absolute()) + pattern, "DATA")
    with download_scope():
        there = list_files(put(bucket, "corpus") + pattern, "DATA")
    assert [(p.parts[-2:], p.read_bytes()) for p in there] == [(p.parts[-2:], p.read_bytes()) for p in here]


def test_a_name_in_a_store_stays_inside_the_cache(bucket):
    for name in ("a.txt", "../../../../escaped.txt", "b/..\\..\\escaped.txt"):
        fsspec.filesystem("memory").pipe_file(f"{bucket}/{name}", b"text")
    assert [path.name for path in list_files(bucket, "DATA")] == ["a.txt"]
    assert not list(Path().rglob("*escaped*"))


def test_a_run_is_the_same_wherever_its_data_lies(bucket, tiny):
    for seed, name in enumerate(("a", "b", "held")):
        support.write_rows(f"corpus/{name}.jsonl", support.stories(40, seed))
    url = put(bucket, "corpus")
    remote = {"data.train": url, "data.valid": f"{url}/held.jsonl", "data.cache": "elsewhere"}
    there = train(tiny | remote)
    assert not Path("cache").exists()
    assert url in (there.folder / "config.yaml").read_text()
    on_disk = tiny | {"data.train": "corpus", "data.valid": f"file://{Path.cwd()}/corpus/held.jsonl"}
    assert train(on_disk).folder == there.folder
    assert_same_bytes(there, train(on_disk | {"out": "twin"}))


@pytest.mark.parametrize("name", ["text", "text.idx", "text.bin", "*.bin", ""])
def test_a_token_store_comes_whole_and_with_its_tokenizer(bucket, name):
    write("tokens/tokenizer.json", "{}")
    support.write_store("tokens/text", [[1, 2, 3], [4, 5]])
    (prefix,), tokenized = find_files(f"{put(bucket, 'tokens')}/{name}", "DATA")
    assert tokenized
    for own in ("text.bin", "text.idx", "tokenizer.json"):
        assert prefix.with_name(own).read_bytes() == Path("tokens", own).read_bytes()


def test_recordings_come_from_a_folder_or_from_a_table_that_names_them(bucket, command):
    table = tones.table("hums", count=12)
    write(table, table.read_text() + "clips/lost.wav,low,s1\n")
    url = put(bucket, "hums")
    small = {"model.layers": 1, "model.hidden": 32, "train.steps": 2, "train.device": "cpu", "out": "run"}
    ended = command("train", "tera", f"data.train={url}/hums.csv", *words(small))
    assert ended.returncode == 0
    assert f"clips/lost.wav is missing: named in {url}/hums.csv, line 14" in ended.stderr
    assert not train(small | {"data.train": table}, "tera").trained  # the same content, so the same run
    etude.embed("run", "hums/clips/*/*.wav", output="here.npz", quiet=True)
    etude.embed("run", f"{url}/clips/*/*.wav", output="there.npz", quiet=True)
    here, there = np.load("here.npz"), np.load("there.npz")
    assert np.array_equal(here["vectors"], there["vectors"])
    assert list(there["files"]) == [f"{bucket}/{name}" for name in here["files"]]
    write("hums/lists/up.csv", "audio\n../clips/low/000.wav\n")
    for file in (put(bucket, "hums") + "/lists/up.csv", write("far.csv", f"audio\n{there['files'][4]}\n")):
        assert np.allclose(etude.embed("run", file, quiet=True), here["vectors"][4], atol=1e-5)


def test_eval_and_predict_read_urls(bucket, tiny):
    run, rows = train(tiny | {"train.steps": 2}, "bert"), write("rows.txt", "The [MASK] sees the dog.\n")
    assert etude.predict(run, put(bucket, rows), quiet=True) == etude.predict(run, rows, quiet=True)
    here, there = tiny["data.train"], put(bucket, tiny["data.train"])
    assert etude.eval(run, "masked", there, quiet=True) == etude.eval(run, "masked", here, quiet=True)


def test_an_objectives_own_tables_are_known_by_content(bucket, tiny):
    task = {"path": put(bucket, file := task_rows.file_of("classify", 30)), "pattern": "{text} [MASK]"}
    settings = tiny | {"objective.tasks": [task], "train.steps": 2, "out": "run"}
    assert train(settings, "glm").status == "finished"
    put(bucket, write(file, file.read_text().replace("pet", "tame")))
    with pytest.raises(ConfigError, match=r"objective\.tasks: the content"):
        train(settings, "glm")


def test_prompts_and_word_lists_come_from_urls(bucket, tiny):
    prompts = put(bucket, write("prompts.txt", "The heron\n"))
    run = train(tiny | {"train.steps": 2, "eval.samples.prompts": prompts})
    assert run.details["valid/samples"][0]["prompt"] == "The heron"
    here = task_rows.word_lists()
    there = here | {
        "objective.attributes": [put(bucket, path) for path in here["objective.attributes"]],
        "objective.stereotypes": put(bucket, here["objective.stereotypes"]),
    }
    settings = {"model.pretrained": run, "data.train": tiny["data.train"], "train.steps": 3}
    twin = train(settings | here | {"out": "twin"}, "debias")
    assert_same_bytes(train(settings | there, "debias"), twin)


def test_a_mistyped_command_shows_no_credentials(command):
    for word in (f"s3://ann:{SECRET}@bucket/a.txt", f"data.train=[{{s3://ann:{SECRET}@bucket/a.txt]"):
        ended = command("train", "gpt", word)
        assert ended.returncode == 2 and "s3://bucket/a.txt" in ended.stderr and SECRET not in ended.stderr


def test_messages_name_the_url(bucket, command):
    write("corpus/deep/bad.jsonl", '{"text": "fine"}\n{"text": \n')
    url = put(bucket, "corpus")
    for typed in (url, f"{url}/deep/bad.jsonl", f"{url}/*/*.jsonl"):
        assert (
            f"Error: {url}/deep/bad.jsonl, line 2" in command("prepare", "gpt", f"data.train={typed}").stderr
        )
    for typed in (f"{url}/lost.txt", f"{url}/*.csv"):
        ended = command("prepare", "gpt", f"data.train={typed}")
        assert (ended.returncode, ended.stderr) == (2, f"Error: data.train: nothing found at {typed}.\n")


@pytest.mark.parametrize(
    "signed", ["http://{host}/a.jsonl?sig={secret}", *support.slow("http://ann:{secret}@{host}/a.jsonl")]
)
def test_a_run_fetches_once_outlasts_an_outage_and_keeps_no_credentials(signed, tiny, command):
    password = SECRET if "?" in signed else base64.b64encode(f"ann:{SECRET}".encode()).decode()
    with serving(Web({"a.jsonl": tiny["data.train"].read_bytes()}, password)) as web:
        host = f"{HOST}:{web.port}"

        def go(secret, *more):
            settings = tiny | {"data.train": signed.format(host=host, secret=secret)}
            ended = command("train", "gpt", *words(settings), *more)
            assert secret not in ended.stdout + ended.stderr
            return ended

        assert f"http://{host}/a.jsonl refused access" in go("a-wrong-secret").stderr
        assert go(SECRET, "train.stop_at=2").returncode == 0
        assert "Resuming" in go(SECRET, "train.stop_at=4").stderr
        assert web.downloads == ["/a.jsonl"]
        web.down = True
        ended = go("a-later-secret")
        assert "Going on with the copy in the cache" in ended.stderr and "Resuming" in ended.stderr
        assert "Finished 8 steps" in ended.stdout
        assert holding(SECRET) == holding("a-later-secret") == []
        shutil.rmtree("cache")
        ended = go(SECRET)
        assert ended.returncode == 2 and f"http://{host}/a.jsonl cannot be reached" in ended.stderr


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_signed_table_of_recordings_outlasts_an_outage(processes):
    table = tones.table("hums", count=12)
    write(table, table.read_text() + "clips/lost.wav,low,s1\n")
    files = {path.as_posix(): path.read_bytes() for path in Path("hums").rglob("*.*")}
    with serving(Web(files, SECRET)) as web:
        settings = {"model.layers": 1, "model.hidden": 32, "train.steps": 2, "train.device": "cpu"}
        settings |= {"data.train": f"http://{HOST}:{web.port}/hums/hums.csv?sig={SECRET}"}
        settings |= {"parallel.processes": processes}
        paused = train(settings | {"train.stop_at": 1}, "tera")
        assert sorted(web.downloads) == sorted(f"/{name}" for name in files)
        web.down = True
        finished = train(settings, "tera")
    assert (finished.status, finished.folder) == ("finished", paused.folder)
    assert holding(SECRET) == []


@pytest.mark.parametrize("tags", [True, False])
def test_a_changed_object_is_fetched_again(tags):
    with serving(Web({"in/a b.txt": b"first"}, tags=tags)) as web:
        url = f"http://{HOST}:{web.port}/in/a%20b.txt"
        assert fetched(url) == fetched(url) == b"first"
        web.files["in/a b.txt"] = b"other"
        assert fetched(url) == b"other"
        del web.files["in/a b.txt"]
        with pytest.raises(DataError, match="nothing found"):
            fetched(url)


def test_a_page_of_links_and_an_archive_are_folders(bucket):
    with serving(Web({"in/a.txt": b"a", "in/b.txt": b"b"})) as web:
        assert [p.read_text() for p in list_files(f"http://{HOST}:{web.port}/in/", "DATA")] == ["a", "b"]
    write("corpus/a.txt", "a"), write("corpus/b.md", "b")
    archive = put(bucket, shutil.make_archive("all", "zip", "corpus"))
    assert [path.read_text() for path in list_files(f"zip://*.txt::{archive}", "DATA")] == ["a"]


def test_a_download_that_is_cut_short_leaves_nothing(bucket, monkeypatch):
    url = put(bucket, write("a.txt", "the whole text"))
    with monkeypatch.context() as patch, pytest.raises(DataError, match="cut short"):
        patch.setattr(type(fsspec.filesystem("memory")), "get_file", lambda _, path, to: write(to, "the"))
        fetched(url)
    assert fetched(url) == b"the whole text"


def test_a_silent_store_is_given_up(bucket, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(remote_fs, "ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", lambda *_: released.wait())
    with pytest.raises(DataError, match="cannot be reached: no answer"):
        fetched(f"{bucket}/a.txt")
    released.set()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ConfigError, match="pip install aiohttp"):
        fetched(f"http://{HOST}:1/a.txt")
    with pytest.raises(ConfigError, match="no protocol called s4"):
        fetched("s4://bucket/a.txt")


_FROM_THE_HUB = """
import json, sys
from etude.data.io.sources import list_files
from etude.errors import DataError

def found(address):
    try:
        return {path.name: path.read_text() for path in list_files(address, "DATA")}
    except DataError as error:
        return str(error)

print(json.dumps([found(address) for address in sys.argv[1:]]))
"""


def test_data_sets_come_from_the_hub():
    """In a process of its own, since the hub's client reads its endpoint as it is imported."""
    files = {
        "README.md": b"card",
        ".gitattributes": b"*",
        "data/train.csv": b"rows",
        "data/test.csv": b"more",
    }
    write("from_the_hub.py", _FROM_THE_HUB)
    names = ["name", "name/data/tr*.csv", "name/data/test.csv", "name/data/lost.csv", "other/a.csv"]
    with serving(Hub(files)) as hub:
        environment = {"HF_ENDPOINT": f"http://{HOST}:{hub.port}", "HF_HOME": "hf", "HF_TOKEN": SECRET}
        environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        urls = [f"hf://datasets/owner/{name}" for name in names]
        ended = support.run(*urls, module="from_the_hub", environment=environment)
    assert ended.returncode == 0, ended.stderr
    *found, lost, other = json.loads(ended.stdout)
    assert found == [{"train.csv": "rows", "test.csv": "more"}, {"train.csv": "rows"}, {"test.csv": "more"}]
    assert f"nothing found at {urls[3]}" in lost and f"nothing found at {urls[4]}" in other
    assert len([path for path in hub.downloads if "/resolve/" in path]) == 2
    assert holding(SECRET) == []


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/*.jsonl", "*/a.jsonl", ""])
@pytest.mark.parametrize("remote", [True, False])
def test_a_folder_that_cannot_be_listed_is_an_error(remote, pattern, monkeypatch):
    top = f"memory://{uuid.uuid4().hex}" if remote else str(Path("data").absolute())
    for year in ("2023", "2024"):
        with fsspec.open(f"{top}/{year}/a.jsonl", "w") as file:
            file.write('{"text": "a"}\n')

    def locked(call):
        def refusing(path=".", *arguments, **options):
            inside = call.__name__.endswith("stat")
            if not isinstance(path, int) and (Path(path).parent if inside else Path(path)).name == "2024":
                raise PermissionError(errno.EACCES, "Permission denied", os.fspath(path))
            return call(path, *arguments, **options)

        return refusing

    def failing(store, path, *arguments, listing=MemoryFileSystem.ls, **options):
        if path.endswith("2024"):
            raise OSError("Please reduce your request rate")
        return listing(store, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "ls", failing)
        for name in ("scandir", "listdir", "stat", "lstat"):  # as chmod 0 would, for any user
            patch.setattr(os, name, locked(getattr(os, name)))
        with download_scope(), pytest.raises(DataError, match=r"folder .*2024"):
            list_files(f"{top}/{pattern}", "data.train")
        with download_scope():
            assert len(list_files(f"{top}/*3/*.jsonl", "data.train")) == 1
