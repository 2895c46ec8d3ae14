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
    assert [own.name for own in path.parents[2].iterdir()] == ["new"]  # The temporary folder has no half of a copy.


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


@pytest.mark.parametrize(
    ("start", "repo_type", "revision"),
    [
        ("owner/repo@v1", "model", "v1"),
        ("models/owner/repo", "model", None),
        ("datasets/owner/repo", "dataset", None),
        ("owner/repo@refs/pr/3", "model", "refs/pr/3"),
    ],
)
def test_a_hub_file_is_fetched(path, start, repo_type, revision):
    with mock.patch("huggingface_hub.hf_hub_download", return_value=str(path)) as download:
        assert load_artifact(f"hf://{start}/folder/note.safetensors", Note)[0].text == "old"
    download.assert_called_once_with("owner/repo", "folder/note.safetensors", repo_type=repo_type, revision=revision)


@pytest.mark.parametrize("uri", ["hf://", "hf://owner/repo", "hf://buckets/owner/name/file"])
def test_a_hub_address_with_no_file_in_a_repository_is_refused(uri):
    with pytest.raises(ValueError, match="Can't fetch"):
        load_artifact(uri, Note)


@pytest.mark.parametrize("header_type", [Note, LaterNote])
def test_no_flipped_bit_changes_what_a_file_gives(tmp_path, header_type):
    path, tensors = tmp_path / "note", {"x": torch.arange(6.0).view(2, 3).bfloat16(), "y": torch.tensor(True)}
    save_artifact(path, header_type(text="12"), tensors, overwrite=False)
    data, refused = path.read_bytes(), 0
    for bit in range(8 * len(data)):
        path.write_bytes((int.from_bytes(data, "little") ^ 1 << bit).to_bytes(len(data), "little"))
        try:
            header, found = load_artifact(path, header_type)
        except ValueError:
            refused += 1
            continue
        assert header.text == "12"
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert refused > 7 * len(data)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_artifact("~/note.safetensors", Note(text="new"), {}, overwrite=False)
    assert load_artifact("~/note.safetensors", Note)[0].text == "new"
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]
    save_artifact("~draft of a note", Note(text="no user's"), {}, overwrite=False)
    assert load_artifact(tmp_path / "~draft of a note", Note)[0].text == "no user's"
