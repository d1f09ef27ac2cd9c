"""The stored format of the streams: key encoding, counters and the shuffle. See docs/stream-format.md."""
