"""Messages between two processes: whole, in order, and never waited for."""

import pickle
import random
import socket
from array import array

import numpy as np
import pytest

from jaxserve.engine.channel import Channel
from jaxserve.engine.messages import Outputs, Update


def test_a_reader_that_lags_holds_up_no_sender_and_gets_all_in_order():
    sender, receiver = map(Channel, socket.socketpair())
    rng = random.Random(0)
    sent = [rng.randbytes(rng.choice([1, 100, 2**20])) for _ in range(200)]
    for message in sent[:100]:  # Far more than the socket holds, and nobody reads yet.
        sender.send(message)
    received = []
    for message in sent[100:]:
        received.append(receiver.receive())
        sender.send(message)
    received += [receiver.receive() for _ in range(100)]
    assert received == sent


def test_arrays_cross_whole():
    sender, receiver = map(Channel, socket.socketpair())
    shared = array("i", range(100_000))
    sender.send(sent := [shared, array("i"), np.arange(3), array("d", [0.5]), shared])
    first, empty, numbers, floats, last = receiver.receive()
    assert [first, empty, floats] == [sent[0], sent[1], sent[3]] and last is first
    assert numbers.tolist() == [0, 1, 2]


def test_a_message_cut_short_is_the_end():
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(pickle.dumps(list(range(1000)))[:-9])
    channel = Channel(ours)
    with pytest.raises(EOFError):
        channel.receive()
    channel.send("Nobody hears this, and the sender goes on.")


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_steps_updates_cross_as_they_are(count):
    updates = [Update(key, 1, [5, 6], "ab", None, "stop", 7, 16, None, 2) for key in range(count)]
    crossed = pickle.loads(pickle.dumps(Outputs(updates))).updates
    assert [update._asdict() for update in crossed] == [update._asdict() for update in updates]
