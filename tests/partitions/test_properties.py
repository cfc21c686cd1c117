import tomllib
from itertools import chain

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from fedrt import partitions
from fedrt.base.errors import InputError

ALPHA = st.sampled_from([1e-9, 0.001, 0.1, 1, 100, 1e9])
REDRAWN = {"min_size": st.integers(0, 4), "repair": st.just(True)}
OPTIONS = {
    "iid": {},
    "dirichlet": {"alpha": ALPHA, "balance": st.booleans(), **REDRAWN},
    "dirichlet_client": {"alpha": ALPHA},
    "label_skew": {"classes": st.integers(2, 3)},
    "shards": {"shards": st.integers(1, 3)},
    "quantity": {"beta": ALPHA, **REDRAWN},
    "natural": {},
    "fb_dirichlet": {"alpha": ALPHA, **REDRAWN},
}
COMMON = {"validation": st.sampled_from([0, 0.2, 0.9]), "unlabelled": st.integers(0, 5)}


@pytest.mark.parametrize("name", OPTIONS)
@given(
    draw=st.data(),
    sizes=st.lists(st.integers(10, 60), min_size=4, max_size=6),
    clients=st.integers(3, 8),
    seed=st.integers(0, 2**32),
)
def test_disjoint_complete_and_repeatable(data, split, lists, name, draw, sizes, clients, seed):
    options = draw.draw(st.fixed_dictionaries(OPTIONS[name] | COMMON))
    total = sum(sizes)
    # Class 1 is missing from the training data.
    dataset = data([sizes[0], 0, *sizes[1:]], owners=np.arange(total) % clients)
    first, again = (
        split(name, dataset, clients, seed, local_test="matched", **options) for _ in "ab"
    )

    held = [[*a, *b] for a, b in zip(lists(first), lists(first, "validation"), strict=True)]
    used = [*chain(*held), *first.unlabelled]
    dropped = (total - options["unlabelled"]) % (options.get("shards", 0) * clients or 1)
    assert len(used) == len(set(used)) == total - dropped
    assert set(used) <= set(range(total))
    assert len(first.unlabelled) == options["unlabelled"]
    assert min(map(len, held)) >= options.get("min_size", 0)

    tested = list(chain(*lists(first, "test")))
    assert len(tested) == len(set(tested))
    assert [first.size(client) for client in range(clients)] == list(map(len, lists(first)))
    assert first.empty == {client for client, rows in enumerate(held) if not rows}
    for part in ("train", "validation", "test"):
        assert lists(first, part) == lists(again, part)
        assert first.rows(0, part).dtype == np.int64
    assert first.unlabelled.tolist() == again.unlabelled.tolist()


@pytest.mark.parametrize("name", OPTIONS)
@given(sizes=st.lists(st.integers(0, 3), min_size=1, max_size=4), clients=st.integers(0, 12))
def test_tiny_data_gives_a_split_or_a_reason(data, split, lists, name, sizes, clients):
    total = sum(sizes)
    dataset = data(sizes, owners=np.arange(total) % 2, names="ab")
    options = {"min_size": 0} if "min_size" in OPTIONS[name] else {}
    try:
        partition = split(name, dataset, clients, **options)
    except InputError:
        return
    used = list(chain(*lists(partition)))
    assert partition.clients == clients
    assert 0 < len(used) == len(set(used)) <= total
    assert all(0 <= row < len(dataset.test) for row in chain(*lists(partition, "test")))


@pytest.mark.parametrize("name", OPTIONS)
def test_another_seed_gives_another_split(data, split, lists, name):
    dataset = data([100] * 5, owners=np.arange(500) % 50)
    assert lists(split(name, dataset, 5, seed=0)) != lists(split(name, dataset, 5, seed=1))


@pytest.mark.parametrize("name", partitions.NAMES)
def test_defaults_survive_toml(name):
    chosen = partitions.choose(name)
    text = tomli_w.dumps(chosen(name=name).model_dump(mode="json", exclude_none=True))
    assert chosen(**tomllib.loads(text)) == chosen(name=name)


def test_names(data):
    assert set(partitions.NAMES) == {*OPTIONS, "resample", "saved"}
    assert "alpha" not in partitions.choose("iid").model_fields
    assert partitions.default_name(data([2])) == "iid"
    assert partitions.default_name(data([2], owners=[0, 1])) == "natural"
    with pytest.raises(InputError, match="Did you mean 'dirichlet'"):
        partitions.choose("dirichelt")
