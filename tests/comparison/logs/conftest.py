import pytest

from ampbridge.comparison.logs.columns import LogOptions, read_log


@pytest.fixture
def read(tmp_path):
    """Return the curve of a log with this content."""

    def run(content, name="log", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(str(tmp_path / name), LogOptions(**options))[0]

    return run
