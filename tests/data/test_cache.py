import functools
import gzip
import hashlib
import http.server
import io
import os
import stat
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fedrt.base.cache import cache_folder
from fedrt.base.errors import InputError
from fedrt.data import objects, source, store
from fedrt.data.catalog import SETS, Known, Remote
from fedrt.data.formats import archives

TABLE = b"a,label\n" + b"".join(b"%.1f,%d\n" % (i / 2, i % 2) for i in range(10))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDRT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def table(tmp_path):
    (tmp_path / "table.csv").write_bytes(TABLE)
    return tmp_path / "table.csv"


@pytest.fixture
def decodes(monkeypatch):
    calls, prepare = [], source.prepare
    monkeypatch.setattr(source, "prepare", lambda *given: calls.append(1) or prepare(*given))
    return calls


def test_ranks_that_start_together_decode_once_and_map_the_result(load, table, decodes):
    with ThreadPoolExecutor(4) as pool:
        datasets = list(pool.map(lambda seed: load(table, seed=seed), range(4)))
    assert len(decodes) == len({dataset.fingerprint for dataset in datasets}) == 1
    assert isinstance(datasets[0].train.inputs.base, np.memmap)
    datasets[0].train.labels[:] = 7
    assert load(table).train.labels.max() == 1


def test_the_fingerprint_follows_the_content_and_not_the_path(load, table, tmp_path, cache):
    before = load(table)
    times = table.stat()
    table.write_bytes(TABLE.replace(b"4.5", b"4.6"))
    os.utime(table, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(table).fingerprint != before.fingerprint
    assert len(list(cache.glob("data/*/"))) == 1
    (tmp_path / "copy").write_bytes(TABLE)
    assert load(tmp_path / "copy").fingerprint == before.fingerprint


def test_an_interrupted_decode_is_done_again(load, table, monkeypatch, decodes):
    def fail(descriptor):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(store.os, "fsync", fail)
        with pytest.raises(KeyboardInterrupt):
            load(table)
    assert len(load(table).train) == 8
    assert len(decodes) == 2


@pytest.mark.parametrize("name", ["train_inputs.npy", "dataset.json"])
@pytest.mark.parametrize("kept", [0, -4])
def test_a_damaged_entry_is_decoded_again(load, table, cache, name, kept):
    expected = load(table).train.inputs.copy()
    (file,) = cache.glob(f"data/*/{name}")
    file.write_bytes(file.read_bytes()[:kept])
    assert (load(table).train.inputs == expected).all()


def test_an_unusable_cache_names_the_variable(load, table, monkeypatch):
    monkeypatch.setenv("FEDRT_CACHE", str(table))
    with pytest.raises(InputError, match="Set FEDRT_CACHE"):
        load(table)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_only_its_owner_enters_the_cache_whatever_the_umask(load, site, cache):
    site.write_bytes(TABLE)
    before = os.umask(0)
    try:
        load(name="toy")
        cache_folder("kernels")
    finally:
        os.umask(before)
    assert [mode(path) for path in (cache, *cache.iterdir())] == [0o700] * 4


def test_an_open_cache_is_closed_but_not_the_folder_that_holds_it(load, table, cache):
    names = ("", "data", "downloads", "kernels", "thesis")
    for name in names:
        (cache / name).mkdir()
        (cache / name).chmod(0o777)
    load(table)
    assert [mode(cache / name) for name in names] == [0o777, 0o700, 0o700, 0o700, 0o777]


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can give a folder away.")
def test_a_second_user_of_one_cache_has_folders_of_their_own(load, table, cache):
    (cache / "data").mkdir(parents=True)
    (cache / "data").chmod(0o777)
    os.chown(cache / "data", 4321, -1)
    load(table)
    assert (mode(cache / "data"), list((cache / "data").iterdir())) == (0o777, [])
    assert (mode(cache / "data-0"), len(list(cache.glob("data-0/*/")))) == (0o700, 1)
    os.chown(cache / "data-0", 4321, -1)
    with pytest.raises(InputError, match=r"Another user owns it.*Set FEDRT_CACHE"):
        load(table)


def test_a_disk_may_show_our_files_under_another_id(load, table, cache, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    assert len(load(table).train) == 8
    assert mode(cache / "data") == 0o700


def test_a_decode_that_lost_its_lock_takes_it_again_to_write(load, table, cache, monkeypatch):
    leases, prepare, write = [], source.prepare, store._write

    def losing(*given):
        next(cache.glob("data/*.lease")).unlink()
        return prepare(*given)

    def writing(*given):
        leases.extend(cache.glob("data/*.lease"))
        write(*given)

    monkeypatch.setattr(source, "prepare", losing)
    monkeypatch.setattr(store, "_write", writing)
    assert (len(load(table).train), len(leases)) == (8, 1)


def test_a_dataset_from_python_may_fill_a_third_of_the_jobs_memory(load, monkeypatch):
    examples = [(np.full(2, i, np.float32), i % 2) for i in range(10)]  # 160 bytes
    monkeypatch.setattr(objects, "memory_bytes", lambda: 480)
    assert len(load(name=lambda: examples).train) == 8
    monkeypatch.setattr(objects, "memory_bytes", lambda: 479)
    assert load(name=lambda: examples).lazy
    with pytest.raises(InputError, match="a third of the memory"):
        load(name=lambda: examples, lazy=False)


def test_cached_digits_import_nothing_heavy(load):
    load(name="digits")
    code = (
        "import sys; from fedrt.data import Source; Source(name='digits').load(0, False);"
        "assert not {'sklearn', 'scipy', 'torch', 'PIL', 'pooch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A built-in set called `toy`, published by a server of our own."""
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/toy.csv"
        remote = Remote(url, hashlib.sha256(TABLE).hexdigest())
        monkeypatch.setitem(SETS, "toy", Known(remotes=(remote,)))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder / "toy.csv"
        server.shutdown()


def test_a_set_is_downloaded_once(load, site, capsys):
    site.write_bytes(TABLE)
    with ThreadPoolExecutor(3) as pool:
        assert [len(d.train) for d in pool.map(lambda _: load(name="toy"), range(3))] == [8] * 3
    assert capsys.readouterr().err.count("GET /toy.csv") == 1


def test_a_file_that_its_server_calls_compressed_arrives_as_published(load, site, monkeypatch):
    site.write_bytes(packed := gzip.compress(TABLE))
    remote = Remote(SETS["toy"].remotes[0].url, hashlib.sha256(packed).hexdigest())
    monkeypatch.setitem(SETS, "toy", Known(remotes=(remote,)))
    handler = http.server.SimpleHTTPRequestHandler
    end = handler.end_headers
    monkeypatch.setattr(
        handler,
        "end_headers",
        lambda self: (self.send_header("Content-Encoding", "gzip"), end(self)),
    )
    assert len(load(name="toy").train) == 8


def test_a_publishers_md5_is_checked(load, site, monkeypatch):
    site.write_bytes(TABLE)
    remote = Remote(SETS["toy"].remotes[0].url, hashlib.md5(TABLE).hexdigest())
    monkeypatch.setitem(SETS, "toy", Known(remotes=(remote,)))
    assert len(load(name="toy").train) == 8


def test_a_broken_download_leaves_nothing(load, site, cache):
    site.write_bytes(TABLE[:-6])
    with pytest.raises(InputError, match="cut short"):
        load(name="toy")
    assert not list((cache / "downloads" / "toy").iterdir())


def test_without_a_download_the_user_learns_which_file_goes_where(load, site, cache):
    folder = cache / "downloads" / "toy"
    with pytest.raises(InputError, match=rf"put these files in {folder}:\s+http.*toy\.csv"):
        load(name="toy")
    (folder / "toy.csv").write_bytes(TABLE[:-6])
    with pytest.raises(InputError, match="checksum"):
        load(name="toy")
    (folder / "toy.csv").write_bytes(TABLE)
    assert len(load(name="toy").test) == 2


def pack(path, members, **fields):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name).replace(**fields)
            info.size, info.type = len(content), tarfile.SYMTYPE if fields else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tgz", "a.tar"])
def test_an_archive_reads_as_its_content(load, table, tmp_path, name):
    members = {"set/table.csv": TABLE, "set/README": b"Hello", "__MACOSX/._x": b"\0"}
    assert load(pack(tmp_path / name, members)).fingerprint == load(table).fingerprint


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
@pytest.mark.parametrize("member", ["../../../out.csv", "{}/out.csv", "a\\..\\..\\..\\..\\out.csv"])
def test_an_archive_cannot_write_outside_its_folder(load, tmp_path, name, member):
    with pytest.raises(InputError, match="outside the archive's folder"):
        load(pack(tmp_path / name, {member.format(tmp_path): TABLE}))
    assert not list(tmp_path.rglob("out.csv"))


def test_an_archive_cannot_hold_links(load, tmp_path):
    with pytest.raises(InputError, match="is a link"):
        load(pack(tmp_path / "a.tar", {"door": b""}, linkname=str(tmp_path)))


@pytest.mark.parametrize(("name", "kept"), [("a.tar", 1024), ("a.tar", 1600), ("a.tgz", -12)])
def test_a_truncated_archive_is_refused(load, tmp_path, name, kept):
    path = pack(tmp_path / name, {"1.csv": TABLE, "2.csv": TABLE})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut short"):
        load(path)


def test_a_damaged_header_does_not_end_an_archive_early(load, tmp_path):
    path = pack(tmp_path / "a.tar", {"1.csv": TABLE, "2.csv": TABLE})
    path.write_bytes(path.read_bytes().replace(b"2.csv", b"3.csv"))
    with pytest.raises(InputError, match="damaged"):
        load(path)


def test_a_zip_cannot_hold_links(load, tmp_path):
    link = zipfile.ZipInfo("b.csv")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with pytest.raises(InputError, match="is a link"):
        load(pack(tmp_path / "a.zip", {"a.csv": TABLE, link: b"a.csv"}))


@pytest.mark.parametrize("suffix", [".zip", ".tgz"])
def test_archives_share_a_folder_but_overwrite_nothing(tmp_path, suffix):
    def unpack(members):
        archives.unpack(pack(tmp_path / f"a{suffix}", members), folder)

    (folder := tmp_path / "folder").mkdir()
    unpack({"set/1.csv": b"one", "README": b"first", "set/.DS_Store": b"1"})
    unpack({"set/1.csv": b"one", "README": b"second", "set/.DS_Store": b"2", "set\\2.csv": b"two"})
    with pytest.raises(InputError, match=r"1\.csv', and another archive"):
        unpack({"./set/1.csv": b"uno"})
    assert [path.read_bytes() for path in sorted(folder.glob("set/*.csv"))] == [b"one", b"two"]


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_an_archive_is_limited_in_files_and_bytes(load, tmp_path, monkeypatch, name):
    path = pack(tmp_path / name, {"1.csv": TABLE, "2.csv": TABLE})
    with monkeypatch.context() as patch:
        patch.setattr(archives, "MAX_MEMBERS", 1)
        with pytest.raises(InputError, match="more than 1 files"):
            load(path)
    full = archives.shutil.disk_usage(tmp_path)._replace(free=2 * len(TABLE) - 1)
    monkeypatch.setattr(archives.shutil, "disk_usage", lambda _: full)
    with pytest.raises(InputError, match="more than fits"):
        load(path)


def test_nesting_is_limited(load, tmp_path):
    with pytest.raises(InputError, match="8 folders or archives deep"):
        load(pack(tmp_path / "a.zip", {"d/" * 20 + "table.csv": TABLE}))
