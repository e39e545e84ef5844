"""An S3 endpoint that is silent, busy, or grants rights only below one prefix."""

import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

import convtune as ct
from convtune.cache import places
from tests.cache.support import numbered, write

EMPTY = b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
BUSY = b"<Error><Code>ServiceUnavailable</Code><Message>Try again</Message></Error>"
UNKNOWN = b"<Error><Code>NotImplemented</Code><Message>No such header</Message></Error>"


@pytest.fixture
def endpoint(monkeypatch, loopback_only):
    """A server that allows only writing, and listing "fleet/", which is empty."""
    pytest.importorskip("s3fs")
    import fsspec

    state = SimpleNamespace(requests=0, busy=0, written=[], answering=threading.Event())
    state.accepting = state.has_conditions = True
    state.answering.set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            state.answering.wait()
            prefix = parse_qs(urlsplit(self.path).query).get("prefix", [""])[0]
            status, body = (200, EMPTY) if prefix.startswith("fleet/") else (403, DENIED)
            if state.requests <= state.busy:
                status, body = 503, BUSY
            with suppress(ConnectionError):  # the client may have given up
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def do_PUT(self):
            if not state.accepting:
                return self.rfile.read()  # never asks for the body, and waits for the client to go
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.rfile.read(int(self.headers["Content-Length"]))
            refuses = not state.has_conditions and "If-None-Match" in self.headers
            body = UNKNOWN if refuses else b""
            state.written += [] if refuses else [self.path]
            self.send_response(501 if refuses else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        options = {"endpoint_url": url, "key": "dummy", "secret": "dummy"}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        yield state
        state.answering.set()
        server.shutdown()


def test_an_empty_prefix_needs_no_rights_above_it(endpoint):
    assert ct.cache.pull("s3://team/fleet").entries == 0
    assert ct.cache.pull("s3://team/fleet/").entries == 0


@pytest.mark.parametrize("url", ["s3://team/other", "s3://team/fleet/a.jsonl"])
def test_what_is_forbidden_does_not_pass_for_empty(endpoint, url):
    with pytest.raises(ct.CacheError, match=r"Denied|Forbidden"):
        ct.cache.pull(url)


def test_a_new_bundle_needs_no_rights_above_its_folder_but_a_blind_write_needs_force(endpoint):
    ct.cache.export("s3://team/fleet/a.jsonl")
    with pytest.raises(ct.CacheError, match="force"):
        ct.cache.export("s3://team/other/b.jsonl")
    ct.cache.export("s3://team/other/c.jsonl", force=True)
    assert endpoint.written == ["/team/fleet/a.jsonl", "/team/other/c.jsonl"]


def test_a_busy_endpoint_is_asked_again(endpoint):
    endpoint.busy = 1
    assert ct.cache.pull("s3://team/fleet").entries == 0


def test_a_silent_endpoint_is_tried_three_times_and_no_more(endpoint, monkeypatch):
    from aiobotocore.httpsession import AIOHTTPSession

    tries, send = [], AIOHTTPSession.send  # the server may never see a try that timed out early
    monkeypatch.setattr(AIOHTTPSession, "send", lambda *given: tries.append(1) or send(*given))
    monkeypatch.setattr(places.remote, "HTTP_WAIT", 0.3)
    endpoint.answering.clear()
    with pytest.raises(ct.CacheError, match=r"(?i)timeout"):
        ct.cache.pull("s3://team/fleet")
    assert len(tries) == 3


def test_an_upload_that_is_never_accepted_ends(endpoint, monkeypatch, tmp_path):
    ct.cache.load(write(tmp_path / "a.jsonl", numbered(1)))

    def hurried(*given, upload=places.remote.Remote._upload):
        monkeypatch.setattr(places.remote, "HTTP_WAIT", 0.6)  # only now, after the listing
        upload(*given)

    monkeypatch.setattr(places.remote.Remote, "_upload", hurried)
    endpoint.accepting = False
    with pytest.raises(ct.CacheError, match="cannot be written: timeout"):
        ct.cache.push("s3://team/fleet")


def test_a_server_that_has_no_conditions_and_lists_no_lock_is_refused(endpoint):
    endpoint.has_conditions = False
    with pytest.raises(ct.CacheError, match="does not list a new lock file; 'push'"):
        ct.cache.export("s3://team/fleet/a.jsonl")
    assert "/team/fleet/a.jsonl" not in endpoint.written


def test_so_is_a_client_that_does_not_know_the_condition(endpoint):
    target = places.place("s3://team/fleet/a.jsonl")
    target._unchanged = {"IfOfALaterBotocore": "*"}
    with pytest.raises(ct.CacheError, match="this botocore has no conditional writes"):
        target.write(b"data")
    assert endpoint.written == []
