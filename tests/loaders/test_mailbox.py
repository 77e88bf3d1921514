"""Messages between the training process and its workers."""

import multiprocessing
import os

import pytest

from mldpfs.loaders.torch import mailbox
from mldpfs.loaders.torch.mailbox import Mailbox


@pytest.mark.filterwarnings("ignore:.*fork")
def test_reader_never_sees_partial_message():
    shared = Mailbox(list[int])
    assert shared.read() is None
    shared.write([0])

    def write_messages():
        for number in range(1, 2001):
            shared.write([number] * (1 + number % 7 * 500))

    writer = multiprocessing.get_context("fork").Process(target=write_messages, daemon=True)
    writer.start()
    while writer.is_alive():
        message = shared.read()
        assert message == [message[0]] * (1 + message[0] % 7 * 500)
    assert shared.read()[0] == 2000


def test_message_of_killed_writer_reads_as_none(monkeypatch):
    monkeypatch.setattr(mailbox, "_READ_TIMEOUT_SECONDS", 0.01)
    shared = Mailbox(str)
    shared.write("x" * 100)
    os.ftruncate(shared._descriptor, 50)
    assert shared.read() is None
