"""For plugin authors: the conformance suite, and a wrapper that injects faults."""

from tensorquay.plugin_api._handles import Call
from tensorquay.testing._faults import with_faults
from tensorquay.testing._suite import CaseResult, ConformanceTests, Storage, check_conformance

__all__ = ["Call", "CaseResult", "ConformanceTests", "Storage", "check_conformance", "with_faults"]
