import pytest

from domainbridge.core.classes import read_classes
from domainbridge.core.errors import UserError


@pytest.fixture
def read(tmp_path):
    def read(text, name="classes.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return read_classes(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "back_pack\ndesk lamp\nmouse: computer mouse | trackball\n",
        "\ufeffback_pack \r\n\r\n desk lamp:\r\nmouse:\xa0computer\xa0mouse|trackball",
        "back_pack, desk lamp, mouse: computer mouse | trackball",
        'Class,\nback_pack,\n"desk lamp",\n,\n"mouse: computer mouse | trackball",\n',
        "# Office\rback_pack\rdesk lamp\rmouse:\tcomputer_mouse | trackball\r",
        "#Office\nClasses:\nback_pack\ndesk lamp\n#chair\nmouse: computer mouse | trackball",
        "```text\n- back_pack\n- desk lamp\n- mouse: computer mouse | trackball\n```\n",
    ],
)
def test_a_class_file_as_people_save_it(read, text):
    classes = read(text)
    assert classes.labels == ("back_pack", "desk lamp", "mouse")
    assert classes.phrases == (("back pack",), ("desk lamp",), ("computer mouse", "trackball"))


@pytest.mark.parametrize(
    "text",
    [
        'label\ncat\n"salt, fine"\n',
        'cat,\n"salt, fine",\n',
        'cat,"salt, fine"',
        ',Name,Remarks\n0,cat,\n,,\n1,"salt, fine",white\n',
        "sep=;\r\nid;Class name\r\n1;cat\r\n2;salt, fine\r\n",
        "id\tcategory\tsize\n\tcat\tbig\n2\tsalt, fine\tsmall\n",
    ],
)
def test_a_table_gives_its_column_of_names(read, text):
    assert read(text, "classes.CSV").labels == ("cat", "salt, fine")


def test_a_table_that_does_not_say_where_the_names_are_is_refused(read):
    with pytest.raises(UserError, match="several columns"):
        read('"cat","a feline"\n"dog","a canine"', "classes.csv")


def test_names_that_look_like_headings_or_numbering_can_be_had(read):
    assert read("label\nclass:\n7 up").labels == ("label", "class", "7 up")
    assert read("1_star\n2_stars").phrases == (("1 star",), ("2 stars",))
    assert read("0: cat\n1: dog").phrases == (("cat",), ("dog",))


def test_punctuation_stays_in_a_name(read):
    names = ("tench, Tinca tinca", "16:9", "=1+1", "../x", "a\\b", "#1", "猫")
    assert read("\n".join(names)).labels == names
    assert read("#sun\n#rain").labels == ("#sun", "#rain")
    assert read('"salt, fine"\n"salt, coarse"').labels == ("salt, fine", "salt, coarse")
    assert read("cat: small, furry\ndog: large, loud").labels == ("cat", "dog")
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
        ("n01\tcat\nn02\tdog", "a tab"),
        ("0 cat\n1 dog", "numbered"),
        ("1. cat\n2. dog", "numbered"),
        ("My pets\n\nClass\ncat\ndog", "heading 'Class' below"),
        ("Pets:\ncat\ndog", "like a title"),
        ("dog, horse,\ngiraffe, guitar,\nhouse", "hold commas"),
        ("['cat', 'dog']", "is JSON"),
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


def test_a_column_of_numbers_beside_the_names_is_ambiguous(read):
    with pytest.raises(UserError, match="numbers for names"):
        read("class,label\n0,cat\n1,dog", "classes.csv")
    assert read("class,count\n0,12\n1,40", "classes.csv").labels == ("0", "1")


def test_a_class_file_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "classes.txt").write_text("cat\ndog")
    assert read_classes("~/classes.txt").labels == ("cat", "dog")
