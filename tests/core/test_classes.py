import pytest

from domainbridge.core.classes import read_classes
from domainbridge.core.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "classes.txt").write_bytes(text.encode())
        return read_classes(tmp_path / "classes.txt")

    return read


@pytest.mark.parametrize(
    "text",
    [
        "back_pack\ndesk lamp\nmouse: computer mouse | trackball\n",
        "\ufeffback_pack \r\n\r\n desk lamp:\r\nmouse:\xa0computer\xa0mouse|trackball",
        "back_pack, desk lamp, mouse: computer mouse | trackball",
        'Class,\nback_pack,\n"desk lamp",\n,\n"mouse: computer mouse | trackball",\n',
        "# Office\rback_pack\rdesk lamp\rmouse:\tcomputer_mouse | trackball\r",
    ],
)
def test_a_class_file_as_people_save_it(read, text):
    classes = read(text)
    assert classes.labels == ("back_pack", "desk lamp", "mouse")
    assert classes.phrases == (("back pack",), ("desk lamp",), ("computer mouse", "trackball"))


def test_punctuation_stays_in_a_name(read):
    names = ("tench, Tinca tinca", "16:9", "=1+1", "../x", "a\\b", "#1", "猫")
    assert read("\n".join(names)).labels == names
    assert read_classes('"salt, fine", pepper').labels == ("salt, fine", "pepper")


def test_a_thousand_names_on_the_command_line():
    assert len(read_classes(",".join(f"class {number}" for number in range(1000)))) == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "No classes"),
        ("cat\n", "Only one class"),
        ("desk_lamp\ncat\nDesk Lamp", "'Desk Lamp' is named twice"),
        ("caf\u00e9\ncafe\u0301", "named twice"),
        ("cat\n: a dog", "empty name"),
        ("0\tcat\n1\tdog", "a tab"),
        ('["cat", "dog"]', "is JSON"),
        pytest.param("\n".join(map(str, range(5001))), "limit is 5,000", id="too many"),
    ],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_mistyped_file_is_not_taken_for_a_name():
    with pytest.raises(UserError, match="no class file"):
        read_classes("clases.txt")
