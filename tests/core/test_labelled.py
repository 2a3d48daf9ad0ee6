import pytest

from domainbridge.core.errors import UserError
from domainbridge.core.labelled import read_labelled

EXPECTED = {"cat/a 1.jpg": "cat", "guide dog/b,2.PNG": "guide dog"}


def labels_of(path, known=()):
    return {file.name: label for file, label in read_labelled(path, known)}


@pytest.fixture
def read(tmp_path):
    def read(text, known=()):
        (tmp_path / "labels").write_bytes(text.encode())
        return labels_of(tmp_path / "labels", known)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "cat/a 1.jpg cat\nguide dog/b,2.PNG guide dog\n",
        "\ufeffcat\\a 1.jpg\tcat\r\n\r\nguide dog\\b,2.PNG\tguide dog",
        'cat/a 1.jpg,cat\n"guide dog/b,2.PNG","guide dog"\n',
        "path label\ncat/a 1.jpg 0\nguide dog/b,2.PNG 1\ncat/a 1.jpg 0\n",
        "Title\n\nClass;Notes;File name\ncat;;cat/a 1.jpg\n;;c.jpg\nguide dog;;guide dog/b,2.PNG",
        'image, species\ncat/a 1.jpg, cat\n"guide dog/b,2.PNG", guide dog\n,\n',
        '```csv\nImages,\npath,label\ncat/a 1.jpg,"cat" \n"guide dog/b,2.PNG",guide dog\n```\n',
        "# pets, images\ncat/a 1.jpg\xa0cat\nguide dog/b,2.PNG \tguide dog",
    ],
)
def test_a_list_as_people_save_it(read, text):
    assert read(text) == EXPECTED


def test_numbers_stay_unless_they_clearly_stand_for_folders(read):
    assert read("all/a.jpg 0\nall/b.jpg 1") == {"all/a.jpg": "0", "all/b.jpg": "1"}
    assert read("x/a.jpg 0\ny/b.jpg 1", known="01") == {"x/a.jpg": "0", "y/b.jpg": "1"}


def test_spellings_of_a_label_become_one(read):
    assert set(read("a.jpg Desk lamp\nb.jpg desk_lamp").values()) == {"Desk lamp"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg\nb.jpg", "no labelled images"),
        ("a.jpg cat\na.jpg dog", "both 'cat' and 'dog'"),
        ("a.jpg,train,cat", "add a header"),
        ("path,label\nb,2.jpg,cat", "line 2: more cells"),
        ('path,label\na.jpg,"cat\nb.jpg,dog', "a pair of quotes"),
        ("cat\ndog", "not a list of images"),
    ],
)
def test_an_ambiguous_list_is_refused(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_the_first_folder_that_varies_is_the_class(tmp_path):
    names = {"cat/1.jpg": "cat", "cat/young/2.jpg": "cat", "dog/x/3.jpg": "dog"}
    for name in names:
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "images" / name).touch()
    assert labels_of(tmp_path / "images") == names
    assert labels_of(tmp_path) == {f"images/{name}": label for name, label in names.items()}
    assert set(labels_of(tmp_path, known=["images"]).values()) == {"images"}
