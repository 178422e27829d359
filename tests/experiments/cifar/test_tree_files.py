import json

import pytest

import jaxpar
from experiments.cifar.tree_files import read_tree
from experiments.cifar.trees import CIFAR10_NODES

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]


def nodes(folder, text, classes):
    (folder / "tree.json").write_text(text)
    return read_tree(str(folder / "tree.json"), classes)


def test_the_published_tree_written_as_a_file_gives_its_nodes(tmp_path):
    tree = {
        "vehicles": {"off the road": ["airplane", "ship"], "on it": {"automobile": None, "truck": {}}},
        "animals": [["bird", "frog"], {"pets": [3, 5]}, ["deer", "horse"], []],
    }

    assert nodes(tmp_path, json.dumps(tree), CLASSES) == list(CIFAR10_NODES)


def test_numbers_are_names_where_classes_are_named_by_numbers(tmp_path):
    assert nodes(tmp_path, "[[1, 2], 10]", ["1", "10", "2"]) == [((0, 2), (1,)), ((0,), (2,))]
    with pytest.raises(jaxpar.InputError, match="the class 0"):
        nodes(tmp_path, "[[1, 2], 0]", ["1", "10", "2"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["cat", "dog"]', "lacks 'frog'"),
        ('["cat", ["dog", "frog", 0]]', "'cat' more than once"),
        ('["cat", "dog", "Frogs"]', "Did you mean frog"),
        ('["cat", "dog", true]', "has true where"),
        ("pets: [cat, dog]", "not valid JSON"),
        pytest.param("[" * 5000 + "]" * 5000, "too deeply", id="deep"),
    ],
)
def test_a_faulty_tree_is_explained(tmp_path, text, message):
    with pytest.raises(jaxpar.InputError, match=message):
        nodes(tmp_path, text, ["cat", "dog", "frog"])


def test_a_mistyped_name_lists_the_built_in_trees():
    with pytest.raises(jaxpar.InputError, match="neither a file nor one of cifar10"):
        read_tree("cifar-10", CLASSES)
