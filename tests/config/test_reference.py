"""docs/configuration.md agrees with the code."""

import re
from pathlib import Path

import pytest

from tensorquay.config import Settings, load_settings
from tensorquay.config._settings import KINDS

PAGE = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text(encoding="utf-8")


def test_the_table_has_every_setting_and_its_default():
    reference = PAGE.partition("## Settings")[2]
    assert re.findall(r"^\| `(\w+)\.([a-z_]+)` \| `(.*?)` \|", reference, re.MULTILINE) == [
        (table, key, kind.show(getattr(getattr(Settings(), table), key)))
        for table, kinds in KINDS.items()
        for key, kind in kinds.items()
    ]


def test_the_example_file_loads(config_file):
    config_file(re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert load_settings({}).cache_for("s3").block_size == 4 << 20


@pytest.mark.parametrize(("variable", "value"), re.findall(r"\| `(TENSORQUAY_\w+)=(\w+)`", PAGE))
def test_each_variable_in_a_table_changes_a_setting(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert load_settings({}) != Settings()
