"""Sources of text with no images."""

import json

import pyarrow
import pyarrow.parquet
import pytest
from support import stories

from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.registry import TASKS, Needs
from vtssl.settings.sections import Data


def read(path, pairs="masked_tokens", **settings):
    return [
        (r.captions, r.labels) for r in Splits(Data(train=str(path), val_share=0, **settings), TASKS[pairs].needs).train
    ]


def written(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        "One, two.\nThree.\n\nText\n",
        "\ufeff\r\n One, two. \r\nThree.\r\n \t\r\n\r\nText\r\n\r\n",
        "One, two.\rThree.\r\rText",
    ],
)
def test_a_text_file_is_documents_of_sentences(content, tmp_path):
    assert read(written(tmp_path / "a.txt", content)) == [(["One, two.", "Three."], []), (["Text"], [])]


def test_a_file_with_no_empty_line_is_taken_in_stretches(tmp_path):
    lines = [f"line {number}" for number in range(45)]
    found = read(written(tmp_path / "a.txt", "\n" + "\n".join(lines) + "\n\n"))
    assert [sentences for sentences, _ in found] == [lines[:20], lines[20:40], lines[40:]]


def test_labelled_texts_are_the_same_in_every_format(tmp_path):
    rows = [
        {"text": "Good, very", "label": "yes"},
        {"text": "title", "label": "class"},
        {"text": "Good, very", "label": "yes"},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    written(tmp_path / "a.csv", 'Reviews\n\nText,Label\n"Good, very",yes\ntitle,class\n"Good, very",yes\n')
    written(tmp_path / "a.txt", "label\ttext\nyes\tGood, very\nclass\ttitle\nyes\tGood, very\n")
    written(tmp_path / "a.json", json.dumps(rows))
    written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    for file in tmp_path.iterdir():
        assert read(file, "text_label") == [([row["text"]], [row["label"]]) for row in rows], file


def test_a_stray_quote_in_tsv_takes_in_no_other_row(tmp_path):
    file = written(tmp_path / "a.tsv", 'text\tlabel\n"so\ta\ngood"\tb\n')
    assert read(file, "text_label") == [(['"so'], ["a"]), (['good"'], ["b"])]


def test_folders_of_text_files_are_classes(tmp_path):
    for name in ("good/1.txt", "good/2.TXT", "bad/1.txt", "bad/._1.txt"):
        written(tmp_path / name, f"{name}\n\nmore")
    assert read(tmp_path, "text_label") == [
        ([name, "more"], [name.split("/")[0]]) for name in ("bad/1.txt", "good/1.txt", "good/2.TXT")
    ]
    written(tmp_path / "stray.txt", "text")
    with pytest.raises(InputError, match=r"stray\.txt is in none"):
        read(tmp_path, "text_label")
    (tmp_path / "stray.txt").unlink()
    assert len(read(tmp_path)) == 6


def test_a_manifest_in_a_folder_is_not_read_as_prose(tmp_path):
    written(tmp_path / "captions.txt", "image,caption\na.jpg,A dog\n")
    with pytest.raises(InputError, match="is a manifest"):
        read(tmp_path)


def test_only_an_image_joins_labelled_rows(tmp_path):
    file = written(tmp_path / "a.csv", "file,text,label\na.pdf,one,x\na.pdf,two,y\nb.jpg,three,x\nb.jpg,four,x\n")
    assert read(file, "text_label") == [(["one"], ["x"]), (["two"], ["y"]), (["three", "four"], ["x"])]


def test_captions_need_no_images_and_are_held_out_by_image(tmp_path):
    lines = [f"{image}.jpg#{n}\tcaption {n} of {image}" for n in range(5) for image in range(40)]
    splits = Splits(Data(train=str(written(tmp_path / "tokens.txt", "\n".join(lines)))), Needs(texts=True))
    assert (splits.train.caption_counts().tolist(), splits.val.caption_counts().tolist()) == ([5] * 36, [5] * 4)


def test_copies_of_a_document_are_held_out_together(tmp_path):
    documents = ["\n".join(text) for _, text in stories(25)] * 3
    splits = Splits(Data(train=str(written(tmp_path / "a.txt", "\n\n".join(documents)))), Needs(texts=True))
    assert (len(splits.train), len(splits.val)) == (66, 9)
    assert not set(map(splits.train.text, range(66))) & set(map(splits.val.text, range(9)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n \n", "lists no text"),
        ("a.csv", "review,stars\nfine,3\n", "data.caption_column"),
        ("a.jsonl", '{"a": 1}', "of texts"),
    ],
)
def test_a_source_with_no_text_says_so(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(written(tmp_path / name, content))


def test_check_data_counts_text(command, corpus, masked_run):
    found = command(
        "check-data", "--config", "mlm", "--data.train", corpus, "--text.name", masked_run, "--text.max_length", 4
    )
    assert found.code == 0
    assert "200 documents, 600 sentences" in found.out
    assert "600 sentences will be cut to 4 tokens" in found.out
