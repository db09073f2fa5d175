import pytest

from sgdjax.data import load_data


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "data.csv").write_bytes(text.encode())
        return load_data(tmp_path / "data.csv", **options)

    return load
