import io
import itertools
import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import webdataset
from launching import PRETRAIN, run_forked, run_ranks
from PIL import Image
from stepping import EXACT
from support import ROOT, assert_same_weights, column, serving, settings_file, tiny

import vtssl
from vtssl.data.images.decoding import decode
from vtssl.data.sampling import stream
from vtssl.data.sampling.stream import StreamSampler
from vtssl.data.sources.shards import remote
from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data
from vtssl.workflows.prepare import pack_shards


@pytest.fixture(scope="module")
def packed(scenes, tmp_path_factory):
    """Training shards of 31, 31 and 10 images."""
    out = tmp_path_factory.mktemp("packed") / "shards"
    done = run_forked(ROOT / "data_prep/shards.py", "--data.root", scenes, "--out", out, "--shard-size", 31)
    assert done.returncode == 0, done.stderr
    return out


@pytest.fixture
def shards(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "shards")


@pytest.fixture
def server(shards, monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0, 0))
    monkeypatch.setattr(stream, "SHUFFLED_AMONG", 20)
    with serving(shards) as running:
        yield running


def contents(records):
    return [(image.name, image.read(), captions, labels) for image, captions, labels in records]


def read(source, **settings):
    return Splits(Data(train=str(source), val_share=0, **settings), labels=True)


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def streamed(url, steps, batch_size=8, start=0, **settings):
    data = Data(train=url, **settings)
    plans = StreamSampler(Splits(data).stream, data, batch_size, seed=0).plans(start, range(batch_size))
    return [plan.drawn[slot].image.name for plan in itertools.islice(plans, steps) for slot in range(batch_size)]


def test_shards_keep_the_bytes_captions_and_labels(scenes, packed):
    source, found = Splits(Data(root=str(scenes)), labels=True), read(packed)
    assert (contents(found.train), contents(found.val)) == (contents(source.train), contents(source.val))
    assert (found.train.classes, found.train.multi_label) == (source.train.classes, True)


def test_webdataset_itself_reads_them(scenes, packed):
    first = next(iter(webdataset.WebDataset(str(packed / "train-000000.tar"), shardshuffle=False)))
    _, content, captions, _ = contents(Splits(Data(root=str(scenes))).train)[0]
    assert (first["png"], first["txt"].decode()) == (content, captions[0])


def test_local_shards_train_bit_for_bit_as_their_source_even_with_an_image_missing(own_scenes, tmp_path, command):
    min((own_scenes / "train2017").iterdir()).unlink()
    assert "packed as an empty file" in command("prepare", "shards", "--data.root", own_scenes, "--out", "shards").err
    settings = {"train.steps": 6, "augment.min_crop": 0.5}
    from_shards = vtssl.pretrain(tiny(None, "a", settings | {"data.train": "shards"}))
    assert_same_weights(from_shards, vtssl.pretrain(tiny(own_scenes, "b", settings)))


def test_packing_overwrites_nothing(scenes, shards, command):
    done = command("prepare", "shards", "--data.root", scenes, "--out", shards)
    assert (done.code, "not an empty folder" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("train-000002.tar", 10), ("train-{000000..000001}.tar", 62), ("train-*.tar", 72), ("shards.json", 72)],
)
def test_shards_can_be_named_by_a_pattern(packed, pattern, count):
    assert len(read(packed / pattern).train) == count


def test_other_programs_shards_are_read_without_unpickling(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    members = {"a.b.JPG": b"1", "._a.b.JPG": b"junk", "c.jpg": b"2", "c.pkl": pickle.dumps(Trap()), "c.cls": b"7"}
    write_tar(tmp_path / "00000.tar", members | {"c.json": b'{"caption": "two"}', "a.b.txt": "é\nè".encode()})
    write_tar(tmp_path / "00001.tar", {"c.jpg": b"3", "c.txt": b"the same key"})
    expected = [("a.b.JPG", b"1", ["é\nè"], []), ("c.jpg", b"2", ["two"], ["7"]), ("c.jpg", b"3", ["the same key"], [])]
    assert contents(read(tmp_path).train) == expected
    assert not (tmp_path / "sprung").exists()


def test_a_changed_shard_is_indexed_again(tmp_path):
    for caption in ("old", "new"):
        write_tar(tmp_path / "a.tar", {"a.jpg": b"1", "a.txt": caption.encode()})
        assert [list(read(tmp_path).train.captions) for _ in range(2)] == [[caption]] * 2


def harm(shard, how):
    with tarfile.open(shard) as tar:
        member = tar.getmembers()[6]
    content = shard.read_bytes()
    if how == "missing":
        shard.unlink()
    elif how == "broken header":
        shard.write_bytes(content[: member.offset] + b"?" * 512 + content[member.offset + 512 :])
    else:
        shard.write_bytes(
            content[: {"cut at a header": member.offset, "cut in a file": member.offset_data + 9, "empty": 0}[how]]
        )


@pytest.mark.parametrize("how", ["missing", "broken header", "cut at a header", "cut in a file", "empty"])
@pytest.mark.parametrize("described", [True, False])
def test_a_cut_or_missing_shard_is_named(shards, server, how, described):
    harm(shards / "train-000001.tar", how)
    if not described:
        (shards / "shards.json").unlink()
    with pytest.raises(vtssl.Error, match=r"shard \S+train-000001\.tar is (cut|missing)"):
        len(read(shards).train)
    with pytest.raises(vtssl.Error, match=r"shard http\S+train-000001\.tar is (cut|missing)"):
        streamed(f"{server.url}/train-{{000000..000002}}.tar", 9)


@pytest.mark.parametrize("source", ["pipe:cat a.tar", "s3://bucket/a.tar", "a.tar.gz"])
def test_commands_other_schemes_and_compression_are_refused(command, source):
    done = command("pretrain", "--data.train", source)
    assert (done.code, "runs no command" in done.err or "Decompress" in done.err) == (2, True)


def test_a_newer_shard_format_is_refused(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.jpg": b"1", "a.json": json.dumps({"vtssl_format": 99}).encode()})
    with pytest.raises(vtssl.Error, match="Upgrade vtssl"):
        len(read(tmp_path).train)


def test_a_stream_shows_each_sample_at_most_once_an_epoch_and_resumes_exactly(server):
    names = streamed(server.url, 14, batch_size=10)
    assert len(set(names[:70])) == len(set(names[70:])) == 70
    assert names[:70] != names[70:]
    assert streamed(server.url, 5, batch_size=10, start=9) == names[90:]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_connection_is_taken_up_again(server, ranges):
    expected = streamed(server.url, 9)
    server.ranges, server.cut["train-000000.tar"] = ranges, 70_000
    assert streamed(server.url, 9) == expected
    assert not server.cut


def test_undescribed_shards_are_counted_and_a_wrong_count_is_an_error(shards, server):
    (shards / "shards.json").unlink()
    url = f"{server.url}/train-{{000000..000002}}.tar"
    assert len(set(streamed(url, 9))) == 72
    with pytest.raises(vtssl.Error, match=r"Set --data\.samples 72"):
        streamed(url, 12, samples=100)


@pytest.mark.slow
def test_uneven_shards_fewer_than_the_workers_give_the_losses_of_one_process(shards, tmp_path):
    with serving(shards) as server:
        settings = EXACT | {"data.train": f"{server.url}/train-{{000001..000002}}.tar", "train.steps": 7}
        alone = vtssl.pretrain(tiny(None, tmp_path / "alone", settings))
        config = settings_file(tiny(None, tmp_path / "two", settings | {"data.workers": 2}), tmp_path / "tiny.yaml")
        run_ranks(2, PRETRAIN, "--config", config)
    assert column(tmp_path / "two", "loss") == pytest.approx(column(alone, "loss"), abs=1e-4)


def test_shards_behind_a_url_are_evaluated_as_their_source(own_run, server):
    expected, found = vtssl.linear_eval(own_run), vtssl.linear_eval(own_run, {"data.train": server.url})
    assert found == expected | {"data": f"{server.url} (val)"}


@pytest.mark.slow
def test_a_stream_that_fails_ends_the_command_and_its_workers(shards, tmp_path):
    (shards / "shards.json").unlink()
    with serving(shards) as server:
        settings = {"data.train": f"{server.url}/train-000000.tar", "data.samples": 99, "data.workers": 1}
        done = run_forked(
            PRETRAIN, "--config", settings_file(tiny(None, tmp_path / "run", settings), tmp_path / "t.yaml")
        )
    assert (done.returncode, "--data.samples 31" in done.stderr) == (2, True)


def test_a_stream_with_no_captions_is_refused(shards, server):
    write_tar(shards / "bare.tar", {"a.jpg": b"1", "a.json": b'{"text": "a dog"}'})
    with pytest.raises(vtssl.Error, match=r"data\.caption_column"):
        vtssl.pretrain(tiny(None, shards / "run", {"data.train": f"{server.url}/bare.tar"}))


@pytest.mark.parametrize("samples", [None, 18])
def test_streamed_labels_serve_as_captions_as_they_do_on_a_disk(scenes, shards, server, caplog, samples):
    files = sorted((scenes / "train2017").iterdir())[:18]
    pairs = [
        {f"{n}.png": file.read_bytes(), f"{n}.cls": b"sea_star" if n % 2 else b"ring"} for n, file in enumerate(files)
    ]
    write_tar(shards / "classes.tar", {name: content for pair in pairs for name, content in pair.items()})
    run = vtssl.pretrain(
        tiny(None, shards / "run", {"data.train": f"{server.url}/classes.tar", "data.samples": samples})
    )
    assert "its labels serve as captions" in caplog.text
    assert vtssl.load(run).text_tower.tokenizer.inner.tokenize("sea star ring") == ["Ġsea", "Ġstar", "Ġring"]


def share_of_stream(url, slots, steps=12, start=0, texts="captions", samples=72):
    data = Data(train=url, samples=samples)
    sampler = StreamSampler(Splits(data).stream, data, 8, seed=0, texts=texts)
    plans = itertools.islice(sampler.plans(start, slots), steps)
    return [[next(sampler.candidates(plan, slot)) for slot in slots] for plan in plans]


@pytest.mark.parametrize("texts", ["captions", "labels", None])
def test_a_process_fetches_only_its_share_of_indexed_shards_and_gets_the_streams_samples(shards, server, texts):
    share = share_of_stream(server.url, range(2, 4), texts=texts)
    fetched, resumed = server.sent[".tar"], share_of_stream(server.url, range(2, 4), 2, 10, texts)
    whole = share_of_stream(server.url, range(8), texts=texts)
    assert share == [batch[2:4] for batch in whole]
    assert resumed == share[10:]
    # A quarter of each batch, for four thirds of an epoch.
    assert fetched < 0.4 * sum(tar.stat().st_size for tar in shards.glob("train-*.tar"))


def test_images_without_captions_keep_their_places_in_an_indexed_stream(scenes, tmp_path):
    files = sorted((scenes / "train2017").iterdir())[:30]
    rows = (f"{file},{'' if number % 3 == 0 else 'a shape'}\n" for number, file in enumerate(files))
    (tmp_path / "pairs.csv").write_text("image,caption\n" + "".join(rows))
    pack_shards(Data(train=str(tmp_path / "pairs.csv"), val_share=0), tmp_path / "out", 11)
    with serving(tmp_path / "out") as server:
        share, whole = (share_of_stream(server.url, range(size), samples=None) for size in (4, 8))
    assert share == [batch[:4] for batch in whole]


@pytest.mark.parametrize("lacking", ["ranges", "train-000000.tar.index", "train-000001.tar.index"])
def test_without_an_index_or_ranges_the_whole_stream_gives_the_same_share(shards, server, lacking):
    expected = share_of_stream(server.url, range(2, 4))
    server.ranges = lacking != "ranges"
    (shards / lacking).unlink(missing_ok=True)
    assert share_of_stream(server.url, range(2, 4)) == expected


def test_the_index_of_another_shard_is_named(shards, server):
    shutil.copy(shards / "train-000002.tar.index", shards / "train-000001.tar.index")
    with pytest.raises(vtssl.Error, match=r"train-000001\.tar\.index does not describe"):
        share_of_stream(server.url, range(2, 4))


@pytest.mark.slow
def test_the_processes_of_a_machine_download_each_shard_once_to_evaluate(own_run, shards):
    with serving(shards) as server:
        run_ranks(2, "-m", "vtssl", "linear-eval", own_run, "--data.train", server.url)
    assert server.sent[".tar"] == sum(tar.stat().st_size for tar in shards.glob("*.tar"))


def test_shards_can_store_large_images_smaller(tmp_path, command):
    exif = Image.Exif()
    exif[0x0112] = 6
    wide = Image.linear_gradient("L").resize((400, 100)).convert("RGB")
    wide.save(tmp_path / "turned.jpg", exif=exif)
    wide.save(tmp_path / "wide.png")
    wide.resize((90, 20)).save(tmp_path / "small.png")
    (tmp_path / "cut.jpg").write_bytes(b"not an image")
    names = ["turned.jpg", "wide.png", "small.png", "cut.jpg"]
    (tmp_path / "pairs.csv").write_text("image,caption\n" + "".join(f"{name},it is {name}\n" for name in names))
    packing = ["prepare", "shards", "--data.train", "pairs.csv", "--data.val_share", 0, "--out", "out", "--short-side"]
    assert "at least 8" in command(*packing, 0).err
    assert command(*packing, 25).code == 0
    turned, smaller, small, cut = records = list(read(tmp_path / "out").train)
    assert [(record.image.name, record.captions) for record in records] == [(n, [f"it is {n}"]) for n in names]
    assert (decode(turned.image).size, decode(smaller.image).size) == ((25, 100), (100, 25))
    assert np.abs(np.int16(decode(smaller.image)) - np.int16(wide.resize((100, 25)))).mean() < 2
    assert [one.image.read() for one in (small, cut)] == [(tmp_path / name).read_bytes() for name in names[2:]]
