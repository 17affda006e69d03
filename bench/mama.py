"""Writes OpenMAMA's two payloads as a feed handler does: by fid, with no names."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

Fields = Sequence[tuple[int, str, Any]]
"""Each field's fid, type and value."""

VALID_TWO_PLACES = 0x22


def amqp_list(items: Sequence[bytes]) -> bytes:
    body = b"".join(items)
    return struct.pack(">BII", 0xD0, len(body) + 4, len(items)) + body


def _qpid_vector(messages: Sequence[Fields]) -> bytes:
    body = b"\xd0" + b"".join(qpid_fields(message)[1:] for message in messages)
    return struct.pack(">BII", 0xF0, len(body) + 4, len(messages)) + body


_QPID: dict[str, Callable[[Any], list[bytes]]] = {
    "U8": lambda value: [struct.pack(">BB", 0x50, value)],
    "U32": lambda value: [struct.pack(">BI", 0x70, value)],
    "F64": lambda value: [struct.pack(">Bd", 0x82, value)],
    "CHAR": lambda value: [struct.pack(">BI", 0x73, ord(value))],
    "PRICE": lambda value: [struct.pack(">Bd", 0x82, value), bytes([0x50, VALID_TWO_PLACES])],
    "STRING": lambda value: [bytes([0xA1, len(value)]) + value],
    "VECTOR_MSG": lambda value: [_qpid_vector(value)],
}


def qpid_fields(fields: Fields) -> bytes:
    return amqp_list(
        [
            amqp_list([b"\xa1\x01\0", struct.pack(">BH", 0x60, fid), *_QPID[kind](value)])
            for fid, kind, value in fields
        ]
    )


def qpidmsg(fields: Fields) -> bytes:
    return b"Q\0\x53\x70\x45\0\x53\x73\x45\0\x53\x77" + qpid_fields(fields)


def _sized(content: bytes) -> bytes:
    return struct.pack("<I", len(content)) + content


_OMNM: dict[str, tuple[int, Callable[[Any], bytes]]] = {
    "U8": (15, struct.Struct("<B").pack),
    "U32": (19, struct.Struct("<I").pack),
    "F64": (25, struct.Struct("<d").pack),
    "CHAR": (10, str.encode),
    "PRICE": (27, lambda value: struct.pack("<B7xd8x", VALID_TWO_PLACES, value)),
    "VECTOR_MSG": (47, lambda value: _sized(b"".join(_sized(omnm(each)) for each in value))),
}


def omnm(fields: Fields) -> bytes:
    return b"O\x01\0" + b"".join(
        struct.pack("<BHx", _OMNM[kind][0], fid) + _OMNM[kind][1](value)
        for fid, kind, value in fields
    )
