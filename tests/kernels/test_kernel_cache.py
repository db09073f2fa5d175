"""Kernels are compiled once, and no state of the cache can change a result."""

import numpy as np
import pytest

from sgdjax.kernels.llvm import compiler


def multiples(factor=3):
    def write(program, item):
        program.numbers[item] = program.numbers[item] * factor

    numbers = np.arange(5.0)
    compiler.Kernel({"numbers": np.float64}, write)(5, 1e12, numbers=numbers)
    return numbers.tolist()


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("SGDJAX_CACHE", str(tmp_path / "not" / "there"))
    sources, original = [], compiler._compiled
    monkeypatch.setattr(compiler, "_compiled", lambda text: sources.append(text) or original(text))
    return sources


def test_a_kernel_is_compiled_once_into_a_new_folder(compilations):
    assert multiples() == multiples() == [0, 3, 6, 9, 12]
    assert len(compilations) == 1
    assert multiples(2) == [0, 2, 4, 6, 8]
    assert len(compilations) == 2


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda code: code[:100], lambda code: code[:-50] + b"\xff" * 50]
)
def test_a_damaged_file_is_replaced(compilations, tmp_path, damage):
    multiples()
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(damage(path.read_bytes()))
    assert multiples() == multiples() == [0, 3, 6, 9, 12]
    assert len(compilations) == 2


def test_a_folder_that_cannot_be_made(compilations, tmp_path):
    (tmp_path / "not").write_text("a file is in the way")
    assert multiples() == multiples() == [0, 3, 6, 9, 12]
    assert len(compilations) == 2


def test_a_read_only_folder(compilations, tmp_path, monkeypatch):
    def refuse(**_):
        raise PermissionError  # as the system would, except to root

    monkeypatch.setattr(compiler.tempfile, "NamedTemporaryFile", refuse)
    assert multiples() == [0, 3, 6, 9, 12]
    assert not list(tmp_path.rglob("*.kernel"))
