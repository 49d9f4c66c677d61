"""The slots that hold recurrent states: in use by a context or a step, saved, or blank."""

from collections import OrderedDict

from headrace.engine.cache.events import BlockKey

STATE_GROUP = -1  # in the key of a saved state, which stands at the end of the digest's block


class StatePool:
    """Hands out the slots of recurrent states, which are too large for the block pool.

    A saved state is never held. Whoever resumes from it gets a copy at the start of the next step,
    before that step can write to the slot.
    """

    def __init__(self, total: int, most_saved: int) -> None:
        self.total = total
        self.most_saved = most_saved
        self._blank = list(reversed(range(total)))  # a stack, so touched memory is reused first
        self._saved: OrderedDict[BlockKey, int] = OrderedDict()  # least recently used first
        self._keys: dict[int, BlockKey] = {}
        self._copies: list[tuple[int, int]] = []

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._saved)

    def find(self, key: BlockKey) -> int | None:
        return self._saved.get(key)

    def key_of(self, slot: int) -> BlockKey | None:
        """Returns the very key that a slot was last published with. Any thread may call it."""
        return self._keys.get(slot)

    def take(self) -> int:
        """Takes a slot to write in, evicting a saved state if it must. `free` must be above 0."""
        return self._blank.pop() if self._blank else self._saved.popitem(last=False)[1]

    def take_untouched(self) -> int | None:
        """Takes a slot that the next step copies neither from nor to, if there is one."""
        copied = {slot for pair in self._copies for slot in pair}
        for index in reversed(range(len(self._blank))):
            if self._blank[index] not in copied:
                return self._blank.pop(index)
        for key, slot in self._saved.items():
            if slot not in copied:
                return self._saved.pop(key)
        return None

    def take_copy(self, source: int) -> int:
        self.copy(source, slot := self.take())
        return slot

    def resume(self, key: BlockKey) -> int:
        """Takes a slot, into which the next step copies this saved state."""
        self._saved.move_to_end(key)
        return self.take_copy(self._saved[key])

    def release(self, slot: int) -> None:
        self._blank.append(slot)

    def publish(self, slot: int, key: BlockKey) -> bool:
        """Saves a slot's state for reuse, or frees it and returns False if `key` is saved."""
        if key in self._saved:
            self._saved.move_to_end(key)
            self.release(slot)
            return False
        self._keys[slot] = key
        self._saved[key] = slot
        if len(self._saved) > self.most_saved:
            self.forget(next(iter(self._saved)))
        return True

    def forget(self, key: BlockKey) -> None:
        if key in self._saved:
            self.release(self._saved.pop(key))

    def flush(self, tenant: str) -> None:
        for key in [key for key in self._saved if key.tenant == tenant]:
            self.forget(key)

    def copy(self, source: int, target: int) -> None:
        self._copies.append((source, target))

    def take_copies(self) -> list[tuple[int, int]]:
        """Hands over the pairs of source and target that the next step must copy, in order."""
        copies, self._copies = self._copies, []
        return copies
