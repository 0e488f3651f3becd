"""MinIO behind the slow link, over plain HTTP or TLS."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers.server_process import free_port

BUCKET = "bench"
_KEY, _SECRET = "bench-access-key", "bench-secret-key"


@dataclass
class Remote:
    client: object
    """Straight to the server, for setting up."""
    environment: dict
    """What leads a client through the slow link."""
    capped_environment: dict
    """The same, through a link whose connections share one cap."""
    data_folder: Path

    def empty_trash(self):
        """MinIO keeps deleted objects for minutes, in which the cases would fill a RAM disk."""
        for deleted in self.data_folder.glob(".minio.sys/tmp/.trash/*"):
            shutil.rmtree(deleted, ignore_errors=True)

    @property
    def login(self):
        """tensorquay's options for going straight to the server."""
        return {"endpoint_url": self.client.meta.endpoint_url, "key": _KEY, "secret": _SECRET}


@contextmanager
def _running(command, **options):
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _write_certificates(folder):
    import trustme

    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "public.crt")
    issued.private_key_pem.write_to_path(folder / "private.key")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return str(folder / "authority.pem")


def _create_bucket(client):
    from botocore.exceptions import BotoCoreError, ClientError

    for _ in range(100):
        try:
            return client.create_bucket(Bucket=BUCKET)
        except (BotoCoreError, ClientError):
            time.sleep(0.2)
    raise RuntimeError("MinIO did not start")


@contextmanager
def remote_storage(folder: Path, *, tls: bool):
    import boto3

    if not shutil.which("minio"):
        sys.exit("The remote benchmarks need `minio` on PATH; `--only local` runs without it.")
    (certificates := folder / "certificates").mkdir(parents=True)
    authority = _write_certificates(certificates) if tls else None
    scheme, port = "https" if tls else "http", free_port()
    server = ["minio", "server", "--quiet", "--certs-dir", certificates, folder / "data"]
    server += ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    settings = {
        "MINIO_ROOT_USER": _KEY,
        "MINIO_ROOT_PASSWORD": _SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with ExitStack() as stack:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        stack.enter_context(_running(server, env={**os.environ, **settings}, **quiet))
        link = [sys.executable, "-m", "benchmarks.slow_link", str(port)]
        link_port, capped_port = (
            int(stack.enter_context(_running(it, stdout=subprocess.PIPE)).stdout.readline())
            for it in (link, [*link, "shared"])
        )
        client = boto3.Session(_KEY, _SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=f"{scheme}://127.0.0.1:{port}", verify=authority
        )
        _create_bucket(client)
        environment = {
            "AWS_ENDPOINT_URL": f"{scheme}://127.0.0.1:{link_port}",
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        }
        if tls:
            environment |= {"AWS_CA_BUNDLE": authority, "SSL_CERT_FILE": authority}
        capped = environment | {"AWS_ENDPOINT_URL": f"{scheme}://127.0.0.1:{capped_port}"}
        yield Remote(client, environment, capped, folder / "data")
