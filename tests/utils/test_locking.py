import os

import pytest

from nnunetv2_transrender.errors import DirectoryLockedError
from nnunetv2_transrender.utils.locking import lock_directory


def is_locked(directory):
    try:
        with lock_directory(directory, "lock", wait=False):
            return False
    except DirectoryLockedError:
        return True


def test_lock_is_reentrant_and_held_until_outermost_exit(tmp_path):
    with lock_directory(tmp_path, "lock"):
        with lock_directory(tmp_path, "lock"):
            assert is_locked(tmp_path)
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)


def test_inheritable_lock_yields_lock_file_descriptor(tmp_path):
    pytest.importorskip("fcntl")
    with lock_directory(tmp_path, "lock", inheritable=True) as descriptor:
        assert os.path.samestat(os.fstat(descriptor), (tmp_path / "lock").stat()) and is_locked(tmp_path)
    assert not is_locked(tmp_path)
