"""Fuzzes every parser with atheris. Any exception but one of our typed errors is a finding.

An input's first byte picks the target and whether to verify, and the rest is the file. A failing
input is kept in build/fuzz/; give its path to run it again, with the same --only.
"""

import argparse
import shutil
import sys
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "fuzz"
VERIFIED = 0x80  # Only some inputs, since checksums stop nearly all of those at the door.


def load_targets(folder):
    sys.path.insert(0, str(ROOT))
    # Tracing the storage layer too would only slow every run down.
    files = (ROOT / "tensorquay" / "tensor_io").rglob("*.py")
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files]
    with atheris.instrument_imports(include=modules):
        from tests.tensor_io.formats.damage.mutation import make_targets

        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        targets = make_targets(folder)
        # Parsers are imported on first use, which has to be while imports are instrumented.
        for name, target in targets.items():
            if not target.read(target.seed, verify=False):
                sys.exit(f"the seed of {name} cannot be read")
    return targets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--only", default="", help="targets whose names start with this")
    parser.add_argument("inputs", nargs="*", help="failing inputs to run again")
    arguments = parser.parse_args()

    work = WORK / (arguments.only or "all")
    targets = load_targets(work / "files")
    chosen = [target for name, target in targets.items() if name.startswith(arguments.only)]
    if not chosen:
        parser.error(f"the targets are {', '.join(targets)}")
    corpus = work / "corpus"
    corpus.mkdir(exist_ok=True)
    for number, target in enumerate(chosen):
        for first in (number, number | VERIFIED):
            (corpus / f"seed-{first}").write_bytes(bytes([first]) + target.seed)

    def run_one(data):
        if data:
            target = chosen[(data[0] & ~VERIFIED) % len(chosen)]
            target.read(data[1:], verify=None if data[0] & VERIFIED else False)

    options = [f"-max_total_time={arguments.seconds}", f"-artifact_prefix={work}/"]
    options += ["-timeout=20", "-rss_limit_mb=2048", "-max_len=16384", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, *(arguments.inputs or [str(corpus)])], run_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
