import tempfile
from unittest import mock

import pytest
import safetensors.torch
import torch

from sparseattn_core.artifacts import Header, load_artifact, save_artifact


class Note(Header):
    kind = "notes"
    format_version = 1
    text: str


class LaterNote(Note):
    format_version = 2


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = tmp_path / "new" / "folder" / "note.safetensors"
    save_artifact(path, Note(text="old"), {"x": torch.arange(100)}, overwrite=False)
    return path


def test_a_file_is_replaced_only_when_asked_and_refused_work_is_kept(path):
    with pytest.raises(ValueError, match="exists") as refusal:
        save_artifact(path, Note(text="new"), {}, overwrite=False)
    assert load_artifact(path, Note)[0].text == "old"
    assert load_artifact(str(refusal.value).rsplit("kept in ")[-1], Note)[0].text == "new"
    save_artifact(path, Note(text="new"), {}, overwrite=True)
    assert load_artifact(path, Note)[0].text == "new"


def test_a_full_disk_leaves_the_old_file_whole(path):
    def fill_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("No space left on device")

    with mock.patch.object(safetensors.torch, "save_file", fill_disk), pytest.raises(ValueError, match="No space"):
        save_artifact(path, Note(text="new"), {}, overwrite=True)
    assert torch.equal(load_artifact(path, Note)[1]["x"], torch.arange(100))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: safetensors.torch.save_file({"weight": torch.ones(1)}, path), "model weights"),
        (lambda path: save_artifact(path, LaterNote(text=""), {}, overwrite=True), "format version 2"),
        (lambda path: path.unlink(), "no file"),
    ],
)
def test_the_wrong_file_is_named_for_what_it_is(path, damage, message):
    damage(path)
    with pytest.raises(ValueError, match=message):
        load_artifact(path, Note)


def test_a_file_past_its_kinds_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(Note, "most_gibibytes", 0)
    with pytest.raises(ValueError, match="over the limit"):
        load_artifact(path, Note)


def test_a_hub_file_is_fetched(path):
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(path)) as download:
        assert load_artifact("hf://owner/repo@v1/folder/note.safetensors", Note)[0].text == "old"
    download.assert_called_once_with("owner/repo", "folder/note.safetensors", revision="v1")


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_artifact("~/note.safetensors", Note(text="new"), {}, overwrite=False)
    assert load_artifact("~/note.safetensors", Note)[0].text == "new"
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]
    save_artifact("~draft of a note", Note(text="no user's"), {}, overwrite=False)
    assert load_artifact(tmp_path / "~draft of a note", Note)[0].text == "no user's"
