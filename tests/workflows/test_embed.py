import numpy as np
import pytest

import vtssl
from vtssl.workflows import embed


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(embed, "_ROWS_AT_ONCE", 7)


def test_images_come_in_order_and_unreadable_ones_are_listed(command, trained, own_scenes):
    paths = sorted(own_scenes.rglob("*.png"))
    (broken := paths.pop(40)).write_text("broken")
    done = command("embed", trained, "--images", own_scenes, "--out", "out/z.npz")
    assert (done.code, str(broken) in done.err) == (0, True)
    found = np.load("out/z.npz", allow_pickle=False)
    assert (found["ids"].tolist(), found["unreadable"].tolist()) == (list(map(str, paths)), [str(broken)])
    np.testing.assert_allclose(found["features"], vtssl.load(trained).encode_images(paths), atol=1e-5)


def test_texts_stay_as_typed_and_nothing_is_overwritten(command, trained, tmp_path):
    texts = [f'{number} 犬\t"stars" {"and a ring " * (number % 3)}🐕' for number in range(20)]
    (tmp_path / "texts.txt").write_text("\r\n\r\n".join(texts), encoding="utf-8-sig")
    flags = ["embed", trained, "--texts", "texts.txt", "--projected", "--out", "z.npz"]
    assert [command(*flags).code for _ in range(2)] == [0, 2]
    found = np.load("z.npz", allow_pickle=False)
    assert found["ids"].tolist() == texts
    np.testing.assert_allclose(found["features"], vtssl.load(trained).encode_texts(texts, projected=True), atol=1e-5)


def test_with_nothing_to_encode_no_file_is_left(command, trained, tmp_path):
    assert command("embed", trained, "--images", tmp_path, "--out", "z.npz").code == 2
    assert not list(tmp_path.iterdir())
