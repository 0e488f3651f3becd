"""A key-value store for ranks that are threads."""

import threading


class MemoryStore:
    """Behaves as torch's TCPStore does, which tests/integrations/torch checks."""

    def __init__(self):
        self.values = {}
        self._lock = threading.Lock()

    def set(self, key, value):
        with self._lock:
            self.values[key] = value

    def add(self, key, amount):
        with self._lock:
            self.values[key] = b"%d" % (total := int(self.values.get(key, 0)) + amount)
            return total

    def compare_set(self, key, expected, desired):
        with self._lock:
            if self.values.get(key, b"") == expected:
                self.values[key] = desired
            return self.values.get(key, expected)

    def delete_key(self, key):
        with self._lock:
            return self.values.pop(key, None) is not None
