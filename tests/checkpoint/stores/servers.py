"""Local servers for real drivers. Each listens on loopback, in a process of its own that ends with the tests.

Every driver gets its endpoint and dummy or anonymous credentials, so that it looks for no others.
"""

import asyncio
import base64
import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

AZURITE = Path(__file__).parents[3] / "build/azurite/node_modules/.bin/azurite-blob"  # scripts/setup-azurite
USER, PASSWORD = "tester", "dummy-password"
AZURE_KEY = base64.b64encode(b"a dummy key").decode()
# Without these, gcsfs probes for a metadata server, and asks Google what kind of bucket it has.
GCSFS_OFFLINE = {"GCSFS_NO_TELEMETRY": "1", "NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _running(command, is_ready, **options):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            assert any(map(is_ready, process.stdout)), f"{command} did not start"
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def _python_server(kind, root):
    port = free_port()
    with _running([sys.executable, __file__, kind, str(port), root], lambda line: line == "ready\n", cwd=root):
        yield port


@contextlib.contextmanager
def azure(root):
    """Yields a URL below which the tests may write, and the options of its driver. So do the others."""
    assert AZURITE.exists(), "run scripts/setup-azurite first"
    port = free_port()
    flags = ["--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"{USER}:{AZURE_KEY}"}
    with _running(command, lambda line: "successfully listens" in line, cwd=root, env=environment):
        endpoint = f"BlobEndpoint=http://127.0.0.1:{port}/{USER}"
        account = f"DefaultEndpointsProtocol=http;AccountName={USER};AccountKey={AZURE_KEY};{endpoint};"
        from azure.storage.blob import BlobServiceClient

        BlobServiceClient.from_connection_string(account).create_container("bucket")
        yield "az://bucket", {"connection_string": account}


@contextlib.contextmanager
def gcs(root):
    os.environ.update(GCSFS_OFFLINE)
    with _python_server("gcs", root) as port:
        yield "gs://bucket", {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}", "project": "tests"}


@contextlib.contextmanager
def sftp(root):
    with _python_server("sftp", root) as port:
        options = {"username": USER, "password": PASSWORD, "look_for_keys": False, "allow_agent": False}
        yield f"sftp://127.0.0.1:{port}", options


@contextlib.contextmanager
def ftp(root):
    with _python_server("ftp", root) as port:
        yield f"ftp://127.0.0.1:{port}", {"username": USER, "password": PASSWORD}


def _serve_gcs(port, root):
    from gcp_storage_emulator.server import create_server

    create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket").start()


def _serve_sftp(port, root):
    import asyncssh

    class Login(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return (username, password) == (USER, PASSWORD)

    async def listen():
        key = asyncssh.generate_private_key("ssh-ed25519")
        await asyncssh.create_server(
            Login, "127.0.0.1", port, server_host_keys=[key], sftp_factory=lambda c: asyncssh.SFTPServer(c, root)
        )

    loop = asyncio.new_event_loop()
    loop.run_until_complete(listen())
    threading.Thread(target=loop.run_forever, daemon=True).start()


def _serve_ftp(port, root):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    FTPHandler.authorizer = DummyAuthorizer()
    FTPHandler.authorizer.add_user(USER, PASSWORD, root, perm="elradfmw")
    threading.Thread(target=FTPServer(("127.0.0.1", port), FTPHandler).serve_forever, daemon=True).start()


if __name__ == "__main__":
    logging.disable()
    {"gcs": _serve_gcs, "sftp": _serve_sftp, "ftp": _serve_ftp}[sys.argv[1]](int(sys.argv[2]), sys.argv[3])
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)
