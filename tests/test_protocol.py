"""The frames of the agents' socket, whose bytes older agents depend on."""

import pytest

from skyweb.protocol import LogChunk, Stored, decode_frame, encode_frame


@pytest.mark.parametrize(
    ("frame", "payload"),
    [
        (LogChunk(1, 258, b"text"), bytes(7) + b"\x01" + bytes(6) + b"\x01\x02text"),
        (LogChunk(1, 0, b""), bytes(7) + b"\x01" + bytes(8)),
        (Stored(4), '{"type":"Stored","log_bytes":4}'),
    ],
)
def test_a_frame_keeps_its_wire_format(frame, payload):
    assert (encode_frame(frame), decode_frame(payload)) == (payload, frame)


def test_a_message_of_an_unknown_type_decodes_to_none():
    assert decode_frame('{"type":"FromTheFuture"}') is None


@pytest.mark.parametrize("payload", [b"", bytes(15), "", "[]", '{"type":"Stored","log_bytes":"4"}'])
def test_a_malformed_frame_raises_value_error(payload):
    with pytest.raises(ValueError, match=r"malformed|Expecting"):
        decode_frame(payload)
