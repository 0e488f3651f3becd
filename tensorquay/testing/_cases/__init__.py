"""The conformance cases. Each module holds a group, and a case's name says what must be true."""

from tensorquay.testing._cases import directories, matrix, names, reading, transfers, writing

CASES = {
    name: case
    for module in (matrix, reading, writing, directories, transfers, names)
    for name, case in module.cases.items()
}
