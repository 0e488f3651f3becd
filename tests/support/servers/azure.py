"""Azurite, the Azure Storage emulator, on loopback."""

import base64
import uuid
from dataclasses import dataclass, replace

import pytest

from tests.support.requirements import need_module, need_program
from tests.support.servers.relay import Relayed, run_relay
from tests.support.servers.server_process import run_server

ACCOUNT = "testaccount"
KEY = base64.b64encode(b"a key for tests only").decode()


def connection_string(endpoint, key=KEY):
    return f"AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}/{ACCOUNT};"


@dataclass(frozen=True)
class Container:
    bucket: str
    endpoint: str
    client: object
    """The SDK's client of this container, straight to the server."""

    @property
    def url(self):
        return f"az://{self.bucket}"

    @property
    def options(self):
        return {"connection_string": connection_string(self.endpoint)}

    def put(self, key, data):
        self.client.upload_blob(key, data, overwrite=True)

    def get(self, key):
        return self.client.download_blob(key).readall()

    def keys(self):
        return list(self.client.list_blob_names())


@pytest.fixture(scope="session")
def azure_server():
    need_module("azure.storage.blob")
    program = need_program("azurite-blob")

    def command(port, folder):
        address = "--blobHost", "127.0.0.1", "--blobPort", str(port)
        flags = "--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence", "--silent"
        return [program, *address, *flags]

    with run_server(command, environment={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}) as endpoint:
        yield endpoint


@pytest.fixture
def azure(azure_server, monkeypatch):
    """A fresh `Container`, which plain `az://` URLs reach here and in subprocesses."""
    name, settings = f"test-{uuid.uuid4().hex[:12]}", connection_string(azure_server)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
    sdk = need_module("azure.storage.blob")
    with sdk.ContainerClient.from_connection_string(settings, name) as client:
        client.create_container()
        yield Container(name, azure_server, client)


@pytest.fixture
def azure_relay(azure, monkeypatch):
    """`azure` behind a `Relay`, with the attributes of both."""
    with run_relay(azure.endpoint) as relay:
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(relay.endpoint))
        yield Relayed(replace(azure, endpoint=relay.endpoint), relay)
