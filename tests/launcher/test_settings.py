import codecs
import contextlib
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt import InputError
from fedrt.launcher.configure import configure
from fedrt.launcher.settings import parse_words, read_source
from fedrt.results.folder import RunFolder
from tests.support import hashes

CLEAN = """# A café's study
algorithm = { name = "fedprox", mu = 0.5 }
model = "linear"
rounds = 1

[local]
lr = 0.05
"""
SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "bom": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "capitals": CLEAN.replace("fedprox", "FedProx").replace("[local]", "[Local]").encode(),
    "spaces": CLEAN.replace("\n", " \t\n\n").rstrip().encode(),
}


def from_words(*words):
    source, layer = parse_words(words)
    return configure([read_source(source) if source else {}, layer])


@pytest.mark.parametrize("form", SAVED)
def test_a_file_saved_on_windows_gives_the_same_model(train, tmp_path, form):
    (tmp_path / "clean.toml").write_text(CLEAN, "utf-8")
    (tmp_path / "saved.toml").write_bytes(SAVED[form])
    saved = train(tmp_path / "saved.toml")
    assert (saved.config["algorithm"]["mu"], saved.config["local"]["lr"]) == (0.5, 0.05)
    assert hashes(saved) == hashes(train(tmp_path / "clean.toml"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('data.path = "data\\new.csv"', "line 1: a backslash"),
        ("algorithm = “fedavg”", "straight quotes"),
        ("rounds = 1\nrounds = 2", "line 2"),
        ("[local]\nlr = 0,1", "line 2"),
        ("x = " + "[" * 5000, "nested too deep"),
        ("a." * 5000 + "b = 1", "nested too deep"),
        ("#" * 2**20 + "\n", "past 1,048,576 bytes"),
        ("format_version = 3", "Upgrade fedrt"),
        (" \n", "is empty"),
        ("rounds =\xa05", "non-breaking space"),
        ("```toml\nrounds = 5\n```", "Delete the lines with"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, complaint):
    (tmp_path / "bad.toml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=complaint):
        from_words(str(tmp_path / "bad.toml"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("round=3", "Did you mean 'rounds'"),
        ("lr=0.1", "Did you mean 'local.lr'"),
        ("local.epoch=1", "Did you mean 'local.epochs'"),
        ("algorithm=fedporx", "Did you mean 'fedprox'"),
        ("model=lenet", "Did you mean 'lenet5'"),
        ("partition=dirichelt", "Did you mean 'dirichlet'"),
        ("engine=staked", "Did you mean 'stacked'"),
        ("compression=top_k", "Did you mean 'topk'"),
        ("gfl", "Did you mean 'gfl[12]'"),
        ("algorithm.mu=0.1", "Unknown key for algorithm=fedavg 'algorithm.mu'"),
        ("compression=fp16 compression.ratio=0.1", "needs compression=topk"),
        ("devices.deadline_seconds=3", "needs devices=uniform or phones"),
        ("rounds=0", "rounds=0 is impossible"),
        ("local.lr=nan", "local.lr=nan is impossible"),
        ("local.lr=0,1", "local.lr=0,1 is impossible"),
        ("--rounds=3", "Write rounds=3"),
        ("rounds= 3", "without spaces"),
        ("missing.toml", "Cannot read missing.toml"),
        ("algorithm=missing.py:Mine", "There is no file"),
    ],
)
def test_bad_words_name_the_remedy(words, complaint):
    with pytest.raises(InputError, match=complaint):
        from_words(*words.split())


def test_the_last_of_rival_keys_wins():
    config = from_words("gfl1", "cohort=7")
    assert (config.cohort, config.sample_rate) == (7, None)
    config = from_words("cohort=7", "sample_rate=0.5")
    assert (config.cohort, config.sample_rate) == (None, 0.5)


def test_a_presets_options_lapse_with_their_part():
    config = from_words("gfl1", "partition=dirichlet", "partition.alpha=0.1")
    assert (config.partition.alpha, config.partition.local_test) == (0.1, "by_class")


@pytest.mark.parametrize(
    "words",
    [
        "gfl1 algorithm=moon",
        "algorithm=fedme algorithm.cluster_rounds=5,10 local.clip=none cohort=3",
        "privacy=gaussian privacy.epsilon=3 compression=qsgd compression.bits=8 devices=phones",
    ],
)
def test_a_saved_configuration_reads_back_the_same(tmp_path, words):
    config = from_words(*words.split())
    RunFolder(tmp_path).write_config(config)
    assert from_words(str(tmp_path / "config.toml")).model_dump() == config.model_dump()
    assert tomllib.loads((tmp_path / "config.toml").read_text())["format_version"] == 2


KEYS = [
    "rounds",
    "local",
    "local.lr",
    "local.lr.x",
    "algorithm",
    "algorithm.weights",
    "eval",
    "loss",
]
KEYS += ["model.head", "engine", "seed", "methods.fedavg.rounds", "devices", "attack", "out", "."]
VALUES = [
    "1",
    "-1",
    "1e999",
    "true",
    "none",
    "[1]",
    "[[]]",
    "{a=1}",
    "{}",
    '""',
    "1979-05-27",
    "[,]",
]


@given(st.lists(st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES)), min_size=1, max_size=2))
def test_any_setting_is_taken_or_refused(tmp_path_factory, pairs):
    words = [f"{key}={value}" for key, value in pairs]
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_text("\n".join(words))
    for given_as in (words, [str(path)]):
        with contextlib.suppress(InputError):
            assert from_words(*given_as).rounds >= 1


@given(st.binary(max_size=60) | st.text("[]{}=.,\"'\\\n#ab1 ", max_size=60).map(str.encode))
def test_any_bytes_are_read_or_refused(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "fuzzed.toml"
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        assert all(isinstance(key, str) for key in read_source(path))


def test_a_methods_table_is_found_in_any_case_and_never_ignored():
    assert from_words("algorithm=ditto", "Methods.Ditto.algorithm.lam=0.25").algorithm.lam == 0.25
    with pytest.raises(InputError, match="Did you mean 'ditto'"):
        from_words("methods.dito.algorithm.lam=0.25")


def test_an_option_has_no_options():
    with pytest.raises(InputError, match=r"Unknown key 'local\.schedule\.decay'"):
        from_words("local.schedule=step", "local.schedule.decay=0.5")
