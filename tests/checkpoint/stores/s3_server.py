"""moto's S3 on loopback, in a process of its own, behind a layer that counts requests and injects faults."""

import contextlib
import json
import logging
import re
import socket
import subprocess
import sys
import threading
import urllib.request

KEY, SECRET = "AKIADUMMYKEY12345678", "dummy/Secret+0123456789"
_DENIED = f"<Error><Code>AccessDenied</Code><Message>Access Denied for {KEY}</Message></Error>".encode()


class Server:
    """The test's end. A fault applies to the requests whose "METHOD /path?query" matches, after `after` of them."""

    def __init__(self):
        self._process = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.url,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/nonexistent",
            "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def close(self):
        self._process.communicate(timeout=30)

    def _control(self, command, **arguments):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/_control/{command}", json.dumps(arguments).encode(), timeout=120) as answer:
            return json.load(answer)

    def take_log(self):
        """The requests since the last call, each with the number of bytes in its answer."""
        return self._control("log")

    @contextlib.contextmanager
    def fault(self, kind, pattern, after=0, times=10**9):
        """`kind` is deny, cut (the connection), lose_answer or stall."""
        self._control("fault", kind=kind, pattern=pattern, after=after, times=times)
        try:
            yield
        finally:
            self._control("fault")

    def wait_for_stall(self):
        assert self._control("wait")


class _Layer:
    def __init__(self, app):
        self._app, self._log, self._fault, self._lock = app, [], {}, threading.Lock()
        self._has_stalled, self._is_cleared = threading.Event(), threading.Event()

    def __call__(self, environ, start_response):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        if environ["PATH_INFO"].startswith("/_control/"):
            start_response("200 OK", [])
            return [json.dumps(self._control(environ["PATH_INFO"].split("/")[-1], json.loads(_body(environ)))).encode()]
        kind = self._fault_for(request)
        if kind is None:
            data = b"".join(self._app(environ, start_response))
            self._log.append((request, len(data)))
            return [data]
        if kind == "lose_answer":
            b"".join(self._app(environ, lambda *_: None))
        else:
            _body(environ)
        if kind == "stall":
            self._has_stalled.set()
            self._is_cleared.wait(120)
        if kind != "deny":
            with contextlib.suppress(OSError):
                environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        start_response("403 Forbidden", [("Content-Length", str(len(_DENIED)))])
        return [] if request.startswith("HEAD") else [_DENIED]

    def _fault_for(self, request):
        with self._lock:
            fault = self._fault
            if not fault or not re.search(fault["pattern"], request):
                return None
            fault["after"] -= 1
            return fault["kind"] if -fault["times"] <= fault["after"] < 0 else None

    def _control(self, command, arguments):
        if command == "wait":
            return self._has_stalled.wait(100)
        if command == "log":
            log, self._log = self._log, []
            return log
        self._fault = arguments
        self._has_stalled.clear()
        return self._is_cleared.clear() if arguments else self._is_cleared.set()


def _body(environ):
    return environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))


def _serve():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").disabled = True
    server = make_server("127.0.0.1", 0, _Layer(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # so that it ends with the tests, however they end


if __name__ == "__main__":
    _serve()
