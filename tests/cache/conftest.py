import functools
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import convtune as ct
from tests.cache.gcs_server import GcsServer
from tests.cache.support import PROXIED, source
from tests.tuning.scheduler import let_native_win


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Neither a proxy nor the user's own cloud account has a part in these tests."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "FSSPEC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def tuned(tmp_path, restart):
    """A bundle from a machine like this one, with the widths 8 and 9. The local cache is empty."""
    path = tmp_path / "published" / "tuned.jsonl"
    with ct.settings(cache_dir=tmp_path / "other machine"), pytest.MonkeyPatch.context() as patch:
        let_native_win(patch)
        source(8), source(9)
        ct.cache.export(path)
    restart()
    return path


@pytest.fixture
def web(tmp_path):
    """An HTTP server for the folder "published". It answers only while ``answering`` is set."""
    seen = SimpleNamespace(requests=[], answering=threading.Event(), tls=None, busy=0)
    seen.answering.set()

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            seen.requests.append((self.path, self.headers["Authorization"]))
            seen.answering.wait()
            with suppress(ConnectionError):  # the client may have given up
                if len(seen.requests) <= seen.busy:
                    self.send_error(503)
                elif self.path.removeprefix(PROXIED).startswith("/moved?to="):
                    self.send_response(302)
                    self.send_header("Location", self.path.partition("=")[2] or self.path)
                    self.end_headers()
                elif self.path.startswith("/encoded?as="):
                    self.send_response(200)
                    self.send_header("Content-Encoding", self.path.partition("=")[2])
                    self.end_headers()
                    self.wfile.write(seen.body)
                elif self.path.startswith("/huge"):
                    self.send_response(200)
                    self.send_header("Content-Length", str(2**40))
                    self.end_headers()
                else:
                    self.path = self.path.removeprefix(PROXIED)
                    self.send_error(503) if "broken" in self.path else super().do_GET()

        def log_message(self, *arguments):
            pass

    handler = functools.partial(Handler, directory=tmp_path / "published")

    class Server(ThreadingHTTPServer):
        def get_request(self):
            client, address = super().get_request()
            return seen.tls.wrap_socket(client, server_side=True) if seen.tls else client, address

    with Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        seen.url = f"http://127.0.0.1:{server.server_port}"
        yield seen
        seen.answering.set()
        server.shutdown()


S3_SERVER = """
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
input()
"""


@pytest.fixture(scope="module")
def s3_endpoint():
    for package in ("moto", "flask", "flask_cors", "s3fs"):
        pytest.importorskip(package)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen([sys.executable, "-c", S3_SERVER], env=environment, **pipes) as server:
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        server.kill()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch, loopback_only):
    import fsspec

    for name, value in {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_S3_ENDPOINT_URL": s3_endpoint,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_endpoint})
    name = f"bucket-{time.time_ns()}"
    fsspec.filesystem("s3").mkdir(name)
    return f"s3://{name}"


@pytest.fixture
def gcs(monkeypatch, loopback_only):
    """The objects of gs://team, which the real gcsfs reaches on a server of ours."""
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # that would call Google
    system = pytest.importorskip("gcsfs.core").GCSFileSystem
    with GcsServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        client = system(token="anon", endpoint_url=url, skip_instance_cache=True)
        monkeypatch.setattr("fsspec.core.url_to_fs", lambda url: (client, url.partition("://")[2]))
        yield server.objects
        server.shutdown()
