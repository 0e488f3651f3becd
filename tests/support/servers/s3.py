"""An S3 server on loopback: MinIO when it is on PATH, else moto's."""

import json
import os
import shutil
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

import pytest

from tests.support.requirements import missing, need_module
from tests.support.servers.relay import Relayed, run_relay
from tests.support.servers.server_process import free_port, run_server

KEY, SECRET, REGION = "test-access-key", "test-secret-key", "us-east-1"


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    is_minio: bool

    @cached_property
    def client(self):
        """boto3's, straight to the server."""
        return (
            need_module("boto3")
            .Session(KEY, SECRET, region_name=REGION)
            .client("s3", endpoint_url=self.endpoint)
        )

    def new_bucket(self, name=None):
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return Bucket(name, self.endpoint, self.client, self.is_minio)


@dataclass(frozen=True)
class Bucket:
    bucket: str
    endpoint: str
    client: object
    is_minio: bool

    @property
    def url(self):
        return f"s3://{self.bucket}"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def keys_under(self, policy):
        """The environment's variables for temporary keys that MinIO holds to an IAM policy."""
        if not self.is_minio:
            pytest.skip("moto evaluates no policy")
        session = need_module("boto3").Session(KEY, SECRET, region_name=REGION)
        keys = session.client("sts", endpoint_url=self.endpoint).assume_role(
            RoleArn="arn:aws:iam::123456789012:role/test",
            RoleSessionName="test",
            Policy=json.dumps(policy).replace("BUCKET", self.bucket),
        )["Credentials"]
        return {
            "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
            "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
            "AWS_SESSION_TOKEN": keys["SessionToken"],
        }

    def put(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def unfinished_uploads(self):
        def keys(prefix):
            page = self.client.list_multipart_uploads(Bucket=self.bucket, Prefix=prefix)
            return [upload["Key"] for upload in page.get("Uploads", [])]

        # MinIO mixes in those of other buckets, unless it is asked about one key.
        return [key for name in sorted({*keys("")}) for key in keys(name) if key == name]


def _minio(port, folder):
    addresses = "--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"
    return ["minio", "server", "--quiet", "--certs-dir", "certs", *addresses, f"{folder}/data"]


def _moto(port, folder):
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]


@contextmanager
def run_moto():
    need_module("moto")
    with run_server(_moto, ready_path="/moto-api/") as url:
        yield S3Server(url, is_minio=False)


@contextmanager
def run_s3_server():
    """Gives an `S3Server`, whose data goes with it."""
    if shutil.which("minio"):
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_API_REQUESTS_MAX": "1024",
            "GOGC": "400",  # Go collects its garbage less often.
        }
        with run_server(_minio, ready_path="/minio/health/cluster", environment=settings) as url:
            yield S3Server(url, is_minio=True)
        return
    if os.environ.get("CI", "").lower() == "true":
        missing("minio")
    with run_moto() as server:
        yield server


def _remembered(function, key):
    """Remembers the results of `function` under `key` of its arguments, unless that is None."""
    results = {}

    def call(*arguments, **options):
        if (name := key(*arguments, **options)) is None:
            return function(*arguments, **options)
        if name not in results:
            results[name] = function(*arguments, **options), options  # Keeps their ids in use.
        return results[name][0]

    return call


def _start_clients_quickly(patch):
    """Each test makes new clients, and botocore would work out the same things for every one."""
    loader = need_module("botocore.loaders").JSONFileLoader
    patch.setattr(loader, "load_file", staticmethod(cache(loader().load_file)))
    hooks, endpoints = need_module("botocore.hooks"), need_module("botocore.endpoint_provider")
    for owner, name, key in (
        (endpoints, "RuleSet", lambda rules, partitions, **_: (id(rules), id(partitions))),
        (hooks, "accepts_kwargs", lambda handler: getattr(handler, "__code__", None)),
        (hooks.EventAliaser, "_alias_event_name", lambda aliaser, event: event),
    ):
        if hasattr(owner, name):  # Another release of botocore may lack it, and is only slower.
            patch.setattr(owner, name, _remembered(getattr(owner, name), key))


@pytest.fixture(scope="session")
def s3_server():
    with run_s3_server() as server, pytest.MonkeyPatch.context() as patch:
        _start_clients_quickly(patch)
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A fresh `Bucket`, which plain `s3://` URLs reach here and in subprocesses."""
    bucket = s3_server.new_bucket()
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    return bucket


@pytest.fixture
def s3_relay(s3, monkeypatch):
    """`s3` behind a `Relay`, with the attributes of both. `client` bypasses the relay."""
    with run_relay(s3.endpoint) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
        yield Relayed(replace(s3, endpoint=relay.endpoint), relay)
