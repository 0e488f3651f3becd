"""Our loader of botocore's API descriptions finds what botocore's own does."""

import json

import pytest

from tests.support.requirements import need_module


def test_it_agrees_with_botocores_loader_and_prefers_the_users_files(tmp_path):
    loaders, exceptions = need_module("botocore.loaders"), need_module("botocore.exceptions")
    from tensorquay.filesystems._plugins.s3.models import shared_loader

    (folder := tmp_path / "sts" / "2099-01-01").mkdir(parents=True)
    (folder / "service-2.json").write_text(json.dumps({"mine": True}))
    ours, theirs = shared_loader(str(tmp_path)), loaders.create_loader(str(tmp_path))
    assert ours.search_paths == theirs.search_paths
    assert ours.load_service_model("sts", "service-2") == {"mine": True}
    for kind in ("service-2", "endpoint-rule-set-1"):  # Other tests' clients change those of S3.
        assert ours.load_service_model("sqs", kind) == theirs.load_service_model("sqs", kind)
    with pytest.raises(exceptions.UnknownServiceError, match="sts"):
        ours.load_service_model("absent", "service-2")
