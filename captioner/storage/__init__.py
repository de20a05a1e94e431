"""Atomic writes, JSON files, locks, the cache, content digests and shards."""
