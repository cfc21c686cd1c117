import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fedrt.engine.kernels import compiler, obstacle

CC = os.environ.get("CC") or "cc"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, as a new process would find it."""
    (tmp_path / "chain.c").write_text("int answer;")
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    monkeypatch.setenv("FEDRT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_load", compiler._load.__wrapped__)
    return tmp_path / "kernels"


@pytest.mark.parametrize(
    ("command", "reason"), [("no-such-cc", "no C compiler 'no-such-cc'"), ("false", "failed")]
)
def test_a_missing_or_broken_compiler_is_named(monkeypatch, command, reason):
    monkeypatch.setenv("CC", command)
    assert reason in obstacle()


def test_a_cache_that_cannot_be_written_is_named(cache):
    cache.write_text("a file in the folder's place")
    assert "FEDRT_CACHE" in obstacle()


def test_builders_that_start_together_leave_one_file_that_is_then_reused(cache):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: compiler.Library("chain"), range(3)))
    (built,) = cache.iterdir()
    first = built.stat().st_ino
    compiler.Library("chain")
    assert built.stat().st_ino == first


def test_constants_compiler_processor_and_source_each_change_the_key(cache, monkeypatch, tmp_path):
    compiler.Library("chain", size=1)
    compiler.Library("chain", size=2)
    monkeypatch.setenv("CC", f"{CC} -g")
    compiler.Library("chain", size=2)
    monkeypatch.setattr(compiler, "_target", lambda _: "another processor")
    compiler.Library("chain", size=2)
    (tmp_path / "shared.h").write_text("")
    compiler.Library("chain", size=2)
    assert len(list(cache.iterdir())) == 5


def test_a_damaged_file_is_built_again(cache, monkeypatch, tmp_path):
    compiler.Library("chain")
    (built,) = cache.iterdir()
    damaged = tmp_path / "other" / "kernels" / built.name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"")
    monkeypatch.setenv("FEDRT_CACHE", str(tmp_path / "other"))
    compiler.Library("chain")
    assert damaged.stat().st_size == built.stat().st_size


def rerun_properties(flags, **environment):
    folder = Path(__file__).parent
    files = [folder / "test_layers.py", folder / "test_step.py"]
    chosen = "ties or exact or chain or gather or entropy or descend"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", "-k", chosen, *files],
        env=os.environ | {"CC": f"{CC} {flags}"} | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The flags are x86's.")
@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx -DREGISTERS=32"], ids=["8", "4"])
def test_the_properties_hold_for_narrower_vectors(flags):
    """The tiles of AVX2, and those of NEON."""
    rerun_properties(flags)


@pytest.mark.usefixtures("cache")
def test_the_properties_hold_under_address_sanitizer():
    found = [
        subprocess.check_output([*shlex.split(CC), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    if not all(Path(path).is_absolute() for path in found):
        pytest.skip("the compiler has no AddressSanitizer to preload")
    rerun_properties(
        "-fsanitize=address", LD_PRELOAD=" ".join(found), ASAN_OPTIONS="detect_leaks=0"
    )
