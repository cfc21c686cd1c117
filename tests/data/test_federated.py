"""Formats that come with their own clients."""

import json
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedrt.base.errors import InputError
from fedrt.data.formats import plays

# LEAF's alphabet.
LETTERS = "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}"
RNG = np.random.default_rng(0)


def spell(ids):
    return "".join((LETTERS + "#")[i] for i in np.ravel(ids))


def prose(words):
    return " ".join("".join(RNG.choice(list("abcdef"), 4)) for _ in range(words))


def write_leaf(path, users, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    content = {"users": list(users), "num_samples": [99] * len(users), "user_data": data}
    path.write_text(json.dumps(content), encoding)
    return path


def test_leaf_folders_are_merged_and_joined_on_the_user(load, tmp_path):
    write_leaf(tmp_path / "train/b_train_9.json", {"f2": ([[1, 2], [3, 4]], [1.0, 0.0])}, "utf-16")
    write_leaf(tmp_path / "train/a_train_9.json", {"f10": ([[5, 6]], [2.0]), "f3": ([], [])})
    write_leaf(tmp_path / "test/a.json", {"f10": ([[7, 8]], [0.0]), "f1": ([[9, 9]], [1.0])})
    dataset = load(tmp_path)
    assert dataset.client_names == ("f1", "f2", "f10")
    assert dataset.train.inputs.tolist() == [[5, 6], [1, 2], [3, 4]]
    assert (dataset.train.labels.tolist(), dataset.train.owners.tolist()) == ([2, 1, 0], [2, 1, 1])
    assert (dataset.test.inputs.tolist(), dataset.test.owners.tolist()) == (
        [[9, 9], [7, 8]],
        [0, 2],
    )


def test_what_a_leaf_file_holds_in_vain_is_named(load, tmp_path):
    users = {"a.b": {"x": [[1], [2]] * 3, "y": [0, 1] * 3, "raw": ""}, "a.c": {"x": [], "y": []}}
    (tmp_path / "all.json").write_text(json.dumps({"hierarchies": [], "user_data": users}))
    dataset = load(tmp_path / "all.json")
    assert dataset.client_names == ("a.b",)
    assert "Users without examples in all.json: a.c." in dataset.notes
    assert "Keys not used: hierarchies, raw." in dataset.notes


def test_one_leaf_file_is_split_within_each_user(load, tmp_path):
    sizes = {"a": 10, "b": 1, "c": 6}
    users = {name: ([[0.5]] * n, [i % 2 for i in range(n)]) for name, n in sizes.items()}
    dataset = load(write_leaf(tmp_path / "all", users))
    assert np.bincount(dataset.train.owners).tolist() == [8, 1, 4]
    assert np.bincount(dataset.test.owners).tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"user_data": {"a": {"x": [[1], [2', r"line 1, column 35.*cut short"),
        ('{"user_data": {"a": {"x": [[1], [NaN]], "y": [0, 1]}}}', r"'a' hold nan at index \[1, 0"),
        ('{"user_data": {"a": {"x": [[1], [2, 3]], "y": [0, 1]}}}', r"user 'a', has x\[1\]"),
        ('{"user_data": {"a": {"x": [[1]], "y": [0, 1]}}}', "user 'a', needs lists"),
        ('{"user_data": {"a": {}, "a": {}}}', "key 'a' twice"),
        ('{"users": ["a", "b"], "user_data": {"a": {}}}', "lists user 'b'"),
        ('[{"x": 1}]', "lacks LEAF's"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_bad_leaf_files_are_refused(load, tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(InputError, match=rf"bad\.json.*{message}"):
        load(tmp_path / "bad.json")


def test_femnist_is_the_same_from_leaf_and_from_tff(load, tmp_path):
    ink = RNG.integers(0, 256, (2, 3, 28, 28))
    for split in ("train", "test"):
        users = {f"f{i}": ((ink[i].reshape(3, 784) / 255).tolist(), [0, 61, i]) for i in range(2)}
        write_leaf(tmp_path / "leaf" / f"{split}.json", users)
        with h5py.File(tmp_path / f"fed_emnist_{split}.h5", "w") as file:
            for name, (x, y) in users.items():
                file[f"examples/{name}/pixels"] = np.float32(x).reshape(3, 28, 28)
                file[f"examples/{name}/label"] = np.int32(y)
    dataset = load(tmp_path, "femnist", mean=[0], std=[1])
    assert (dataset.train.inputs == ink.reshape(6, 1, 28, 28)).all()
    assert (dataset.scale, dataset.classes) == ((1 / 255,), 62)
    assert dataset.test.owners.tolist() == [0, 0, 0, 1, 1, 1]
    assert load(tmp_path / "leaf", "femnist").fingerprint == dataset.fingerprint


def write_tff(path, clients):
    with h5py.File(path, "w") as file:
        for name, features in clients.items():
            for feature, values in features.items():
                file[f"examples/{name}/{feature}"] = values


def write_writers(folder, stem="fed_emnist", background=1):
    pixels = np.full((3, 28, 28), background, np.float32)
    pixels[:, 14] = 1 - background
    for split in ("train", "test"):
        write_tff(folder / f"{stem}_{split}.h5", {"f0": {"pixels": pixels, "label": [0, 4, 7]}})


@pytest.mark.parametrize("background", [0, 1])
def test_femnists_background_reaches_the_model_near_zero(load, tmp_path, background):
    write_writers(tmp_path, background=background)
    dataset = load(tmp_path, "femnist")
    assert dataset.train.inputs[0, 0, 0, 0] == 255 * background
    assert abs(255 * background * dataset.scale[0] + dataset.shift[0]) < 0.5
    assert any("light on dark" in note for note in dataset.notes) == (background == 0)


@pytest.mark.parametrize(("stem", "classes"), [("fed_emnist", 62), ("fed_emnist_digitsonly", 10)])
def test_femnists_release_of_digits_has_ten_classes(load, tmp_path, stem, classes):
    write_writers(tmp_path, stem)
    assert load(tmp_path, "femnist").classes == classes


@pytest.mark.parametrize("name", ["cifar100", "file"])
def test_tffs_cifar100_does_not_pair_clients_by_their_numbers(load, tmp_path, name):
    images = RNG.integers(0, 256, (2, 32, 32, 3), np.uint8)
    features = {"image": images, "label": [0, 99], "coarse_label": [4, 13]}
    for split, clients in (("train", "012"), ("test", "01")):
        write_tff(tmp_path / f"fed_cifar100_{split}.h5", dict.fromkeys(clients, features))
    apart = load(
        tmp_path / "fed_cifar100_train.h5", name, test_path=tmp_path / "fed_cifar100_test.h5"
    )
    for dataset in (load(tmp_path, name), apart):
        assert (dataset.client_names, len(dataset.test)) == (("0", "1", "2"), 4)
        assert dataset.test.owners is None
        assert (dataset.test.inputs[1].transpose(1, 2, 0) == images[1]).all()
        assert "Features not used: coarse_label." in dataset.notes
    coarse = load(tmp_path, "cifar100", label="coarse_label")
    assert (coarse.classes, coarse.test.labels.tolist()) == (20, [4, 13, 4, 13])
    # The test rows that are held out of one file are its clients' own.
    assert load(tmp_path / "fed_cifar100_test.h5", name).test.owners.tolist() == [0, 1]


def test_a_tff_client_without_examples_is_named(load, tmp_path):
    full, empty = ({"x": np.ones((n, 2)), "y": np.arange(n) % 2} for n in (6, 0))
    write_tff(tmp_path / "all.h5", {"10.0.0.1": full, "10.0.0.2": empty})
    dataset = load(tmp_path / "all.h5")
    assert dataset.client_names == ("10.0.0.1",)
    assert "Clients without examples in all.h5: 10.0.0.2." in dataset.notes


def test_leaf_celeba_finds_its_images(load, tmp_path):
    (tmp_path / "raw/img_align_celeba").mkdir(parents=True)
    Image.new("RGB", (178, 218), (255, 255, 255)).save(tmp_path / "raw/img_align_celeba/1.jpg")
    for split in ("train", "test"):
        write_leaf(tmp_path / split / "all.json", {"7": (["1.jpg", "1.jpg"], [0.0, 1.0])})
    dataset = load(tmp_path, "celeba")
    assert (dataset.shape, dataset.train.inputs.min()) == ((3, 84, 84), 255)


def write_pfllib(folder, x):
    for split in ("train", "test"):
        (folder / split).mkdir()
        for client in range(11):
            data = {"x": x(client), "y": np.array([client % 2, 2])}
            np.savez_compressed(folder / split / f"{client}.npz", data=data)
    (folder / "config.json").write_text('{"num_clients": 11}')


def test_pfllib_clients_keep_their_numbers_and_their_normalisation(load, tmp_path):
    write_pfllib(tmp_path, lambda client: np.full((2, 3, 32, 32), client / 16, np.float32))
    dataset = load(tmp_path, "cifar10")
    assert dataset.client_names == tuple(map(str, range(11)))
    assert (dataset.train.inputs[:, 0, 0, 0] * 16 == dataset.train.owners).all()
    assert (dataset.scale, len(dataset.test)) == ((), 22)


def test_pfllibs_femnist_keeps_its_scans_and_is_centred_on_their_white(load, tmp_path):
    write_pfllib(tmp_path, lambda client: np.ones((2, 3, 128, 128), np.float32))
    dataset = load(tmp_path, "femnist")
    assert (dataset.shape, dataset.classes, dataset.scale) == ((3, 128, 128), 62, (1, 1, 1))
    assert dataset.shift == pytest.approx([-1] * 3, abs=0.1)


def test_pfllib_news_keeps_the_ids_and_drops_the_lengths(load, tmp_path):
    write_pfllib(tmp_path, lambda client: [(np.array([client, 5, 0]), 2)] * 2)
    dataset = load(tmp_path)
    assert (dataset.train.inputs[-1].tolist(), dataset.vocabulary) == ([10, 5, 0], 11)


ROMEO, NURSE = prose(120), prose(20)
PLAY = (
    f"A Title\n\nROMEO:\n{ROMEO[:299]}\nHear Me:\nit's $3\n\nThe Nurse:\n{NURSE}\n\n"
    f"Page:\nToo short.\n\nRomeo:\n{ROMEO[300:]}\n"
)
SPEECH = f"{ROMEO[:299]} Hear Me: it's #3 {ROMEO[300:]}"


def test_a_play_gives_each_role_its_windows_and_tests_on_later_text(load, tmp_path):
    (tmp_path / "play").write_text(PLAY)
    dataset = load(tmp_path / "play")
    assert dataset.client_names == ("ROMEO", "THE NURSE")
    assert (dataset.shape, dataset.vocabulary, dataset.classes) == ((80,), 90, 90)
    # Romeo says 616 characters: 536 windows, of which 428 train and 79 are skipped.
    for examples, starts in ((dataset.train, range(428)), (dataset.test, range(507, 536))):
        rows = np.flatnonzero(examples.owners == 0)
        assert spell(examples.inputs[rows]) == "".join(SPEECH[i : i + 80] for i in starts)
        assert spell(examples.labels[rows]) == "".join(SPEECH[i + 80] for i in starts)
    assert dataset.train.inputs.text.size == len(SPEECH) + len(NURSE)
    assert dataset.train.inputs[np.zeros((2, 3), int)].shape == (2, 3, 80)


@pytest.mark.parametrize(
    "saved",
    [
        PLAY.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAY.replace("'", "’").encode("cp1252"),
        PLAY.replace("\n", " \n  ").encode("utf-16"),
        PLAY.replace("ROMEO:\n", "ROMEO: ").replace("\nThe Nurse:\n", "THE NURSE: ").encode(),
    ],
    ids=["windows", "word processor", "indented", "inline"],
)
def test_a_play_reads_the_same_however_it_was_saved(load, tmp_path, saved):
    (tmp_path / "clean").write_text(PLAY)
    (tmp_path / "saved").write_bytes(saved)
    assert load(tmp_path / "saved").fingerprint == load(tmp_path / "clean").fingerprint


def test_a_plays_name_is_not_cut_at_a_dot(load, tmp_path):
    for name in ("Henry IV. Part 1", "Henry IV. Part 2", "St. Joan.txt"):
        (tmp_path / name).write_text(PLAY)
    dataset = load(tmp_path)
    expected = ("Henry IV. Part 1/ROMEO", "Henry IV. Part 2/ROMEO", "St. Joan/ROMEO")
    assert dataset.client_names[::2] == expected
    assert any("St. Joan/PAGE" in note for note in dataset.notes)


def test_shakespeare_is_the_same_from_leaf_tff_and_csv(load, tmp_path):
    text = prose(20)
    x, y = [text[i : i + 80] for i in range(19)], list(text[80:])
    (tmp_path / "tff").mkdir()
    (tmp_path / "csv").mkdir()
    for split in ("train", "test"):
        write_leaf(tmp_path / "leaf" / f"{split}.json", {"KING": (x, y)})
        with h5py.File(tmp_path / "tff" / f"shakespeare_{split}.h5", "w") as file:
            file["examples/KING/snippets"] = [text[:49].encode(), text[50:].encode()]
        rows = "".join(f"KING,{window},{label}\n" for window, label in zip(x, y, strict=True))
        (tmp_path / "csv" / f"{split}.csv").write_text("character_id,x,y\n" + rows)
    for folder in ("leaf", "tff", "csv"):
        train = load(tmp_path / folder, "shakespeare").train
        assert (spell(train.inputs[:]), spell(train.labels)) == ("".join(x), text[80:])
        assert train.inputs.text.size <= len(text)


@given(st.lists(st.text("ab", min_size=4, max_size=4), min_size=1))
def test_any_windows_survive_folding(windows):
    raw = plays.from_windows(windows, ["a"] * len(windows), np.zeros(len(windows)))
    assert spell(raw.train.inputs[:]) == "".join(windows)


DATE = "Mon Apr 06 22:19:45 PDT 2009"


def test_sent140_pools_its_files_and_keeps_users_with_fifty_tweets(load, tmp_path):
    def tweets(user, polarity, count):
        return f'"{polarity}","1","{DATE}","NO_QUERY","{user}","so good, caf\xe9"\n' * count

    with zipfile.ZipFile(tmp_path / "trainingandtestdata.zip", "w") as archive:
        training = tweets("ann", 4, 48) + tweets("bob", 0, 49)
        manual = tweets("ann", 0, 2) + tweets("ann", 2, 3) + tweets("bob", 2, 1)
        archive.writestr("training.1600000.processed.noemoticon.csv", training.encode("latin-1"))
        archive.writestr("testdata.manual.2009.06.14.csv", manual.encode("latin-1"))
    dataset = load(tmp_path, "sent140")
    assert (dataset.client_names, len(dataset.train), len(dataset.test)) == (("ann",), 45, 5)
    assert dataset.train.labels.sum() + dataset.test.labels.sum() == 48
    assert "4 neutral tweets of testdata.manual.2009.06.14.csv are left out." in dataset.notes
    assert dataset.transform["words"] == [",", "café", "good", "so"]
    assert dataset.train.inputs[0].tolist() == [3, 2, 0, 1] + [4] * 21


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("'", "’").replace(" so", "\xa0so").encode("utf-16"),
        lambda text: text.replace('","', '";"').replace("\n", ";\r\n  \r\n").encode(),
    ],
)
def test_sent140_reads_the_same_however_it_was_saved(load, tmp_path, saved):
    text = "".join(f'"{p}","1","{DATE}","NO_QUERY","ann","it\'s so café"\n' for p in "04040")
    (tmp_path / "saved.csv").write_bytes(saved(text))
    dataset = load(tmp_path / "saved.csv")
    assert dataset.transform["words"] == ["café", "it's", "so"]
    assert sorted([*dataset.train.labels, *dataset.test.labels]) == [0, 0, 0, 1, 1]


def test_an_unknown_polarity_is_not_taken_for_negative(load, tmp_path):
    rows = (f'"{polarity}","1","{DATE}","NO_QUERY","ann","so good"\n' for polarity in "041")
    (tmp_path / "tweets.csv").write_text("".join(rows))
    with pytest.raises(InputError, match="line 3, is not Sentiment140's"):
        load(tmp_path / "tweets.csv")


@pytest.fixture
def tweets(tmp_path):
    for split, text in (("train", "Good good isn't bad!"), ("test", "new " * 30)):
        x = [["1", DATE, "NO_QUERY", "ann", text, "training"]] * 2
        write_leaf(tmp_path / "tweets" / f"{split}.json", {"ann": (x, [0, 1])})
    return tmp_path / "tweets"


def test_a_learned_vocabulary_comes_from_training_text_alone(load, tweets):
    dataset = load(tweets)
    assert (dataset.vocabulary, dataset.embedding) == (6, None)
    assert dataset.test.inputs.tolist() == [[5] * 25] * 2


@pytest.mark.parametrize("name", ["glove.txt", "glove.zip", "embs.json"])
def test_glove_gives_each_word_its_vector_and_others_zeros(load, tweets, tmp_path, name):
    vectors = {"the": [9, 9], "!": [1, 2], "good": [3, 4], "isn't": [5, 6], "new": [7, 8]}
    text = "".join(f"{word} {a} {b}\n" for word, (a, b) in vectors.items())
    (tmp_path / "glove.txt").write_text(text)
    with zipfile.ZipFile(tmp_path / "glove.zip", "w") as archive:
        archive.writestr("glove.6B.50d.txt", "good 1\n")
        archive.writestr("glove.6B.300d.txt", text)
    leaf = {"vocab": list(vectors), "emba": [*vectors.values(), [0, 0]]}
    (tmp_path / "embs.json").write_text(json.dumps(leaf))
    dataset = load(tweets, glove=tmp_path / name)
    seen = dataset.embedding[dataset.train.inputs[0]].tolist()
    assert seen == [[3, 4], [3, 4], [5, 6], [0, 0], [1, 2]] + [[0, 0]] * 20
    assert dataset.embedding[dataset.test.inputs[0]].tolist() == [[7, 8]] * 25
    assert dataset.vocabulary == len(dataset.embedding)


@pytest.mark.parametrize("text", ["listed", "hashed"])
def test_a_cased_glove_gives_a_word_its_own_spelling_first(load, tweets, tmp_path, text):
    (tmp_path / "glove.txt").write_text("good 1\nGood 2\nBad 3\nISN'T 4\n! 5\n")
    dataset = load(tweets, glove=tmp_path / "glove.txt", text=text)
    assert dataset.embedding[dataset.train.inputs[0, :5], 0].tolist() == [2, 1, 0, 0, 5]


def test_the_transform_for_glove_is_the_same_whatever_clients_wrote_if_hashed(load, tmp_path):
    (tmp_path / "glove.txt").write_text("so 1\ngood 2\nbad 3\n")
    found = []
    for name, text in (("calm", "so good"), ("loud", "SO Bad")):
        path = write_leaf(tmp_path / f"{name}.json", {"ann": ([text, "?"] * 5, [0, 1] * 5)})
        found.append(load(path, glove=tmp_path / "glove.txt", text="hashed"))
    assert found[0].transform == found[1].transform
    assert found[1].transform["else_lower_case"]
    assert {*map(tuple, found[1].train.inputs[:, :2].tolist())} == {(0, 2), (3, 3)}


def test_leafs_tweets_come_with_a_warning_about_the_neutral_ones(load, tweets):
    assert sum("neutral tweets as negative" in note for note in load(tweets).notes) == 1


def test_truncated_glove_is_refused(load, tweets, tmp_path):
    (tmp_path / "glove.txt").write_text("good 1 2\nbad 3")
    with pytest.raises(InputError, match=r"glove\.txt, line 2"):
        load(tweets, glove=tmp_path / "glove.txt")
