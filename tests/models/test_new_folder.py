import errno
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from jaxserve.errors import InputFileError
from jaxserve.weights.new_folder import new_folder
from tests.cli.conftest import jaxserve  # noqa: F401

FILES = ["config.json", "orbax/array"]


def save(target):
    with new_folder(target) as draft:
        (draft / "orbax").mkdir()
        for name in FILES:
            (draft / name).touch(0o600)


def contents(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())


def test_an_empty_folder_stays_the_folder_that_it_is(tmp_path, monkeypatch):
    """A mount point can't be replaced, and a working directory must not be."""
    (tmp_path / "lost+found").mkdir()
    tmp_path.chmod(0o2770)
    before = tmp_path.stat()
    monkeypatch.chdir(tmp_path)
    save(".")
    assert contents(Path()) == FILES and len(list(tmp_path.iterdir())) == 3
    assert (tmp_path.stat().st_ino, tmp_path.stat().st_mode) == (before.st_ino, before.st_mode)


def test_files_get_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    save(tmp_path / "saved")
    modes = {(tmp_path / "saved" / name).stat().st_mode for name in FILES}
    assert modes == {(tmp_path / "usual").stat().st_mode}


@pytest.mark.parametrize("target", ["", "new/deeper"])
def test_every_file_and_every_changed_folder_is_synced(tmp_path, monkeypatch, target):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    save(tmp_path / target)
    assert synced >= {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


@pytest.mark.parametrize("target", ["", "new"])
def test_ctrl_c_stays_itself_and_leaves_nothing(tmp_path, target):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / target) as draft:
        (draft / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_finished_save_outlives_a_clash(tmp_path):
    with (
        pytest.raises(InputFileError, match="What was written is in"),
        new_folder(tmp_path) as draft,
    ):
        (draft / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("theirs")
    assert [(folder / "config.json").read_text() for folder in (draft, tmp_path)] == [
        "ours",
        "theirs",
    ]


@pytest.mark.parametrize(
    "command",
    [
        "convert MODEL URL",
        "train-drafter MODEL --prompts MODEL/config.json --output URL",
        "tune MODEL --trace MODEL/config.json --slo ttft:p95:1 --output URL",
        "serve MODEL --port 0 --record-trace URL",
        "serve MODEL --port 0 --profile-dir URL",
        "bench throughput MODEL --output-json URL",
    ],
)
def test_a_url_never_becomes_a_local_folder(jaxserve, tiny_folder, tmp_path, monkeypatch, command):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    command = command.replace("MODEL", str(tiny_folder)).replace("URL", "gs://bucket/step-1")
    status, _, errors = jaxserve(*command.split())
    assert status == 1 and "is a URL" in errors and not list(tmp_path.iterdir())


def test_a_file_system_needs_neither_modes_nor_syncing(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", Mock(side_effect=OSError(errno.EPERM, "")))
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.EINVAL, "")))
    save(tmp_path)
    assert contents(tmp_path) == FILES
