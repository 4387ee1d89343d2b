"""Data files and recipes as people save them."""

import csv

import pytest

from lightning_fleet import SettingsError
from lightning_fleet.jobs.recipe import Recipe
from lightning_fleet.jobs.texts import read_texts

TEXTS = ["Café, anyone?", 'Two\nlines, "quoted"']
CSV = 'id,text\n1,"Café, anyone?"\n2,"Two\nlines, ""quoted"""\n'
JSONL = '{"text": "Café, anyone?"}\n{"text": "Two\\nlines, \\"quoted\\""}\n'
SAVED = {
    "clean.csv": CSV,
    "windows.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "excel.csv": ("sep=;\n" + CSV.replace("id,", "id;").replace(',"', ';"')).encode("utf-8-sig"),
    "unicode.tsv": CSV.replace("id,", "id\t").replace(',"', '\t"').encode("utf-16"),
    "titled.csv": "My data,\n,\n" + CSV.replace("text", " Text ") + ",\n\n",
    "joined.csv": CSV.replace("\n2,", "\nid,text\n2,"),
    "one column.csv": 'text\nCafé, anyone?\n"Two\nlines, ""quoted"""',
    "clean.jsonl": JSONL,
    "spaced.jsonl": ("\n" + JSONL.replace("\n", "\r\n\r\n").replace("text", "Text")).encode("utf-8-sig"),
    "list.json": "[\n" + JSONL.replace("}\n{", "},\n{") + "]",
    "decomposed.jsonl": JSONL.replace("é", "e\u0301"),
}


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tmp_path / name


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_like_the_clean_file(tmp_path, name):
    assert read_texts(saved(tmp_path, name, SAVED[name]), "text") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "3,one, two\n", "line 5: it has more cells"),
        ("a.csv", CSV + '3,"open\n4,more\n', "line 5: a quote is not closed"),
        ("a.csv", "id,body\n1,x\n", "line 1: no column is called 'text'"),
        ("a.jsonl", JSONL + '{"text": "cut\n{"text": "x"}\n', "line 3: this is not JSON"),
        ("a.jsonl", JSONL + '\n{"body": "x"}\n', "line 4: there is no 'text' among body"),
        ("a.txt", " \n", "has no text"),
        ("a.xlsx", "PK", "is not plain text"),
        ("a.rtf", "{\\rtf1 words}", "is not plain text"),
        ("a.txt", "éèê\n".encode() + b"\xff", "line 2: .* Save it as UTF-8"),
        ("a.csv", "id,text,label\n1,a,b\n3,one, two,\n", "line 3: it has more cells"),
        (
            "a.json",
            '[\n{"text": "a"},\n{"messages": [{"role": "user", "content": null}]}]',
            "line 3: each of",
        ),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(SettingsError, match=message):
        read_texts(saved(tmp_path, name, content), "text")


def test_a_recipe_is_read_as_typed(tmp_path):
    text = (
        "Model: gpt2\r\ndata: my\\notes.txt\r\nlearning-rate: 1e-4\r\nheld_out: 10%\r\nepochs: "
        "'2'\r\noutput:\r\n"
    )
    expected = Recipe("gpt2", "my/notes.txt", learning_rate=1e-4, held_out=0.1, epochs=2)
    assert Recipe.read(saved(tmp_path, "run.yaml", text)) == expected
    for slip, message in (
        ("epoch: 2", r"line 2: .*Did you mean epochs"),
        ("epochs: 0", "line 2"),
        ("", "`data: "),
    ):
        with pytest.raises(SettingsError, match=message):
            Recipe.read(saved(tmp_path, "run.yaml", f"model: gpt2\n{slip}"))


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "id,text\n1,a,\n2,b,\n", ["a", "b"]),
        ("a.csv", 'text\n"two\nlines", and more\nlast\n', ['"two\nlines", and more', "last"]),
        ("a.csv", "x" * 140_000 + "\ntext\na\n", ["a"]),
        ("a.jsonl", '{"text": "cut \\ud83d"}', ["cut \ufffd"]),
        (
            "a.jsonl",
            '{"messages": [{"role": "a", "content": "\\ud83d"}]}',
            [[{"role": "a", "content": "\ufffd"}]],
        ),
    ],
    ids=["last delimiters", "lines in one column", "long title", "half an emoji", "half an emoji in a chat"],
)
def test_odd_records_keep_their_text(tmp_path, name, content, texts):
    csv.field_size_limit(131_072)  # as in a new process
    assert read_texts(saved(tmp_path, name, content), "text") == texts


def test_a_name_too_long_for_a_file_is_not_local(tmp_path):
    assert Recipe("x" * 5000, "a.txt").local_paths(saved(tmp_path, "a.txt", "").parent) == [
        tmp_path / "a.txt"
    ]
