import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalkit as ek
from evalkit._utils.atomic_write import (
    open_atomically,
    require_writable_path,
    write_text_atomically,
)


def test_an_interrupted_write_leaves_the_old_file_and_no_other(tmp_path):
    path = tmp_path / "new" / "report"
    write_text_atomically(path, "old\r\n\ud800")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as stream:
        stream.write("new")
        raise KeyboardInterrupt
    require_writable_path(path)
    assert (path.read_bytes(), [*path.parent.iterdir()]) == (b"old\r\n\\ud800", [path])


def test_a_link_and_the_permissions_of_its_target_are_preserved(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    write_text_atomically(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as executor:
        write = executor.submit(write_text_atomically, pipe, "text")
        assert pipe.read_text() == "text"
        write.result()
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", [".", "file/report"])
def test_an_unwritable_path_is_a_config_error(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(ek.ConfigError, match="Cannot write"):
        require_writable_path(tmp_path / name)
    with pytest.raises(ek.ConfigError, match="Cannot write"):
        write_text_atomically(tmp_path / name, "text")
