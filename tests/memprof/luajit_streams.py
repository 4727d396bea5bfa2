"""Writing LuaJIT memprof streams. A place is a source followed by the numbers of its location."""

INTERNAL, LINE, C_FUNCTION, TRACE = range(1, 5)


def uleb(*numbers):
    out = bytearray()
    for number in numbers:
        while number >= 0x80:
            out.append(number & 0x7F | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


class Stream:
    """Symbols added before `start` are in the opening table, and later ones are events."""

    def __init__(self, version):
        self._version = version
        self._data = bytearray(b"ljs%c\0\0\0" % version)
        self._has_started = False

    def prototype(self, address, chunk):
        return self._symbol(0, LINE, uleb(address, len(chunk)) + chunk.encode() + uleb(1))

    def c_function(self, address, name):
        return self._symbol(1, C_FUNCTION, uleb(address, len(name)) + name.encode())

    def trace(self, *numbers):
        return self._symbol(self._version - 1, TRACE, uleb(*numbers))

    def start(self, version=None):
        self._has_started = True
        return self._add(0x80, b"ljm%c\0\0\0" % (version or self._version))

    def alloc(self, place, address, size):
        return self._event(1, place, address, size)

    def free(self, place, address, size):
        return self._event(2, place, address, size)

    def realloc(self, place, old_address, old_size, address, size):
        return self._event(3, place, old_address, old_size, address, size)

    def end(self):
        return bytes(self._data) + b"\x80"

    def _symbol(self, kind, source, body):
        return self._add(source << 2 if self._has_started else kind, body)

    def _event(self, kind, place, *payload):
        return self._add(place[0] << 2 | kind, uleb(*place[1:], *payload))

    def _add(self, first, rest):
        self._data += bytes([first]) + rest
        return self
