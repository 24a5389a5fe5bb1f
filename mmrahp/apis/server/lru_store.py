"""A bounded store of the values that clients name by id."""

from collections import OrderedDict

from fastapi import HTTPException


class LruStore[T]:
    """Keeps the ``capacity`` most recently used values. Only the event loop may use it."""

    def __init__(self, capacity: int, missing_message: str) -> None:
        self._capacity, self._missing_message = capacity, missing_message
        self._values: OrderedDict[str, T] = OrderedDict()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def put(self, key: str, value: T) -> None:
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)

    def get(self, key: str) -> T:
        """Return a stored value, or raise a 404 if ``key`` is unknown or was evicted."""
        if key not in self._values:
            raise HTTPException(404, self._missing_message)
        self._values.move_to_end(key)
        return self._values[key]
