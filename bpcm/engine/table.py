"""A chained hash table of entries that are keyed by two words."""

from bpcm.engine.state import Entry, Table
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, zero_bytes
from bpcm_transport.native.structs import view, words
from bpcm_transport.native.system import free, malloc

FIRST_BUCKETS = 64
_GOLDEN_RATIO = -0x61C8864680B583EB  # 2**64 divided by it, as a signed word


@compiled
def find(table: Table, owner: int, key: int) -> int:
    """Returns the entry's address, or 0."""
    if not table.count:
        return 0
    entry = view(Entry, table.buckets[_bucket(table, owner, key)])
    while entry and (entry.owner != owner or entry.key != key):
        entry = entry.next
    return entry.address


@compiled
def insert(table: Table, owner: int, key: int, nbytes: int) -> int:
    """Returns the address of a new, zeroed entry of this size, or 0 if there is no memory."""
    if table.count == table.bucket_count and not _grow(table):
        return 0
    entry = view(Entry, malloc(nbytes))
    if entry:
        zero_bytes(entry.address, nbytes)
        entry.owner, entry.key = owner, key
        _link(table, entry)
        table.count += 1
    return entry.address


@compiled
def delete(table: Table, address: int) -> None:
    entry = view(Entry, address)
    bucket = _bucket(table, entry.owner, entry.key)
    before = view(Entry, table.buckets[bucket])
    if before.address == address:
        table.buckets[bucket] = entry.next.address
    else:
        while before.next.address != address:
            before = before.next
        before.next = entry.next
    table.count -= 1
    free(address)


@compiled
def _grow(table: Table) -> bool:
    old, old_count = table.buckets, table.bucket_count
    count = max(2 * old_count, FIRST_BUCKETS)
    buckets = malloc(count * WORD)
    if not buckets:
        return False
    zero_bytes(buckets, count * WORD)
    table.buckets, table.bucket_count = words(buckets), count
    for bucket in range(old_count):
        entry = view(Entry, old[bucket])
        while entry:
            following = entry.next
            _link(table, entry)
            entry = following
    free(old.address)
    return True


@compiled
def _link(table: Table, entry: Entry) -> None:
    bucket = _bucket(table, entry.owner, entry.key)
    entry.next = view(Entry, table.buckets[bucket])
    table.buckets[bucket] = entry.address


@compiled
def _bucket(table: Table, owner: int, key: int) -> int:
    # Two rounds, so that tags which differ only in their high bits spread too.
    mixed = (owner * _GOLDEN_RATIO + key) * _GOLDEN_RATIO
    return (mixed ^ mixed >> 32) * _GOLDEN_RATIO >> 32 & table.bucket_count - 1
