"""Stream version 1 in plain Python, written from docs/stream-format.md. It shares no code with src."""

import hashlib
import math
import struct


def key(*path):
    message = b""
    for part in ("lightning-seeds", 1, *path):
        body = str(part).encode()
        message += (b"s" if isinstance(part, str) else b"i") + struct.pack("<I", len(body)) + body
    return int.from_bytes(hashlib.blake2b(message, digest_size=64).digest(), "little")


def narrow(counter, repeat):
    mirrored = sum(1 << (31 - bit) for bit in range(32) if repeat >> bit & 1)
    x = (counter + counter // 2**32 * 0x9E3779B9 + mirrored) % 2**32
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x ^ (x >> shift)) * factor % 2**32
    return x


def wide(counter, repeat):
    x = counter + repeat * 2**64
    for _ in range(2):
        x = x * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128
        x ^= x >> 64
    return x


def mix(x):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        x = (x ^ (x >> shift)) * factor % 2**64
    return x


def shuffled(size, shuffle_key, positions):
    words = [shuffle_key >> (64 * i) & (2**64 - 1) for i in range(8)]
    if size <= 4096:
        order = sorted(range(size), key=lambda i: mix(mix(i ^ words[0]) ^ words[1]))
        return [order[position] for position in positions]
    rows = math.isqrt(size - 1) + 1
    columns = (size + rows - 1) // rows

    def item(x):
        while True:
            row, column = x // columns, x % columns
            for i in (0, 2, 4, 6):
                row = (row + mix(column ^ words[i]) // 2) % rows
                column = (column + mix(row ^ words[i + 1]) // 2) % columns
            if (x := row * columns + column) < size:
                return x

    return [item(position) for position in positions]


def order(seed, epoch, size, positions):
    return shuffled(size, key(seed, "order", "shuffle", "train", "0", epoch, 0), positions)


def sample_seed(seed, path, bits, epoch, size, index, repeat=0):
    own = key(seed, "augment", path, "sample", "train", "0", size, 0, -1, "fetch") % 2**bits
    return own ^ (narrow if bits == 32 else wide)(epoch * size + index, repeat)


def step_seed(seed, path, bits, epoch, rank, step):
    own = key(seed, "model", path, "rank", "train", epoch, "step", rank) % 2**bits
    return own ^ (narrow if bits == 32 else wide)(step, 0)


def id_seed(seed, path, bits, epoch, sample_id, repeat=0):
    message = b""
    for part in (epoch, sample_id):
        body = str(part).encode()
        message += (b"s" if isinstance(part, str) else b"i") + struct.pack("<I", len(body)) + body
    counter = int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")
    own = key(seed, "augment", path, "sample", "train", "0", "id", 0, -1, "fetch") % 2**bits
    return own ^ (narrow if bits == 32 else wide)(counter, repeat)


def isolated_seed(place, name, call, path, bits):
    """`place` is the path of the tree that `current_seeds()` gives there."""
    of_call = key(*place, "isolated", name, call) % 2**160
    return key(0, "isolated", path, "sample") % 2**bits ^ (of_call >> 128 if bits == 32 else of_call % 2**128)
