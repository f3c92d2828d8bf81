import errno
import os
import struct

import pytest
from tensorboardX import record_writer
from tensorboardX.proto.event_pb2 import Event, SessionLog

from jaxrl_llm.train.tensorboard import Board


def events(path):
    data = path.read_bytes()
    while data:
        (size,) = struct.unpack("Q", data[:8])
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


def test_each_start_has_its_own_file_and_purges_later_steps(tmp_path):
    for step in (9, 10):
        board = Board(tmp_path, step)
        board.add(step + 1, {"reward/mean": 0.5, "count": 3, "absent": float("nan")})
        board.close()
    for step, path in zip((10, 11), sorted(tmp_path.iterdir()), strict=True):
        _, start, scalars = events(path)
        assert (start.step, start.session_log.status, scalars.step) == (step, SessionLog.START, step)
        assert {x.tag: x.simple_value for x in scalars.summary.value} == {"reward/mean": 0.5, "count": 3}


def test_a_full_disk_is_raised_to_the_caller(tmp_path, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    board = Board(tmp_path, 0)
    monkeypatch.setattr(record_writer.RecordWriter, "write", full)
    with pytest.raises(OSError, match="No space"):
        board.add(1, {"loss": 1.0})
    board.close()
