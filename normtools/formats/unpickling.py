"""Read a pickle as a description of objects, without making any of them.

pickletools parses the opcodes, and this builds inert records from them. Python's own Unpickler is not used even
with a harmless `find_class`: it hashes, calls and allocates as the file says.
"""

import codecs
import io
import pickletools
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

MAX_PICKLE_BYTES = 256_000_000
MAX_PLAIN_PICKLE_BYTES = 4_000_000_000  # Its arrays are inside it.
MAX_OPCODES = 5_000_000
MAX_NESTING = 1_000


class LimitError(ValueError):
    """The pickle or archive is larger than any that we read."""


@dataclass(frozen=True)
class Global:
    """The name of a class or function."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Instance:
    """A call that the pickle asks for, with the state, items and entries that its result would get."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Reference:
    """A persistent id: something that is stored outside the pickle."""

    value: Any


class Unpickled(NamedTuple):
    content: Any
    references: list[Reference]


def unpickle(file: IO[bytes], plain: bool = False) -> Unpickled:
    """Read one pickle from where the file stands. Raises ValueError for a damaged one.

    A `plain` pickle is a file by itself and not a part of a torch file, so it may be larger.
    """
    start = file.tell()
    _require_small(file, MAX_PLAIN_PICKLE_BYTES if plain else MAX_PICKLE_BYTES)
    file.seek(start)
    machine = _Machine()
    try:
        while (opcode := _OPCODES[file.read(1)]).name != "STOP":
            machine.step(opcode, _argument(opcode, file))
        return Unpickled(machine.take(1)[0], machine.references)
    except (IndexError, KeyError, DeprecationWarning):  # The last, for a bad escape, if warnings are errors.
        raise ValueError("its opcodes do not fit together") from None


def _argument(opcode: pickletools.OpcodeInfo, file: IO[bytes]) -> Any:
    if opcode.name == "STRING":  # pickletools takes it for ASCII, but Python 2 wrote the bytes of arrays so.
        return codecs.decode(file.readline().rstrip(b"\r\n")[1:-1], "unicode_escape")
    return opcode.arg.reader(file) if opcode.arg else None


_OPCODES = {op.code.encode("latin-1"): op for op in pickletools.opcodes}
# The bytes of each opcode's argument. A negative number is pickletools' code for a width that varies.
_WIDTHS = {code: op.arg.n if op.arg else 0 for code, op in _OPCODES.items() if op.name != "STOP"}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_TWO_LINES = (b"c", b"i")  # GLOBAL and INST have a line for the module and one for the name.


def _require_small(file: IO[bytes], most_bytes: int) -> None:
    """Refuse a pickle with too many opcodes or bytes. Skipping over it is far quicker than building its records."""
    read, left = file.read, most_bytes - 1  # Less one for the STOP.
    for _ in range(MAX_OPCODES):
        code = read(1)
        width = _WIDTHS.get(code)
        if width is None:  # The end, or damage that building will find.
            return
        left -= 1
        if width < 0:
            if width == pickletools.UP_TO_NEWLINE:
                for _ in range(2 if code in _TWO_LINES else 1):
                    left -= len(file.readline(max(left, 0) + 1))
                width = 0
            else:
                left -= _LENGTH_BYTES[width]
                width = int.from_bytes(read(_LENGTH_BYTES[width]), "little")
        left -= width
        if left < 0:
            raise LimitError(f"a pickle of more than {most_bytes:,} bytes")
        if width > io.DEFAULT_BUFFER_SIZE:  # An array. Reading it would allocate what the file only claims to hold.
            file.seek(width - 1, io.SEEK_CUR)
            if not read(1):
                raise ValueError("its pickle ends early")
        elif width:
            read(width)
    raise LimitError(f"more than {MAX_OPCODES:,} objects and steps")


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_OPERANDS = {opcode.name: opcode.stack_before for opcode in pickletools.opcodes}


class _Machine:
    """The pickle stack machine. Beside each value, it keeps how deeply that is nested."""

    def __init__(self) -> None:
        self._stack: list[tuple[Any, int]] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._depth = 0  # Of the values taken last.
        self.references: list[Reference] = []

    def step(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        match opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument % 2**32] = self._stack[-1][0]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self._stack[-1][0]
            case "BINGET" | "LONG_BINGET" | "GET":
                self._stack.append((self._memo[argument], 0))
            case "MARK":
                self._marks.append(len(self._stack))
                _require_shallow(len(self._marks))
            case "DUP":
                self._stack.append(self._stack[-1])
            case "POP" | "POP_MARK":
                self._operands(opcode.name)
            case "PROTO" | "FRAME":
                pass
            case name:
                value = self._build(name, argument, self._operands(name))
                self._stack.append((value, self._depth))

    def take(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self._stack):
            raise IndexError(count)
        taken = self._stack[len(self._stack) - count :]
        del self._stack[len(self._stack) - count :]
        self._depth = max((depth for _, depth in taken), default=0)
        return [value for value, _ in taken]

    def _operands(self, name: str) -> list[Any]:
        wanted = _OPERANDS[name]
        if not wanted:
            self._depth = 0
            return []
        count = len(wanted)
        if pickletools.markobject in wanted:
            count = wanted.index(pickletools.markobject) + len(self._stack) - self._marks.pop()
        # Filling a container does not make it deeper each time.
        if name in ("APPEND", "APPENDS", "ADDITEMS", "SETITEM", "SETITEMS", "BUILD"):
            self._stack[-count] = self._stack[-count][0], self._stack[-count][1] - 1
        operands = self.take(count)
        self._depth += 1
        _require_shallow(self._depth)
        return operands

    def _build(self, name: str, argument: Any, operands: list[Any]) -> Any:
        match name, operands:
            case (("EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3"), _):
                return tuple(operands)
            case (("EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET"), _):  # A real set would hash its items.
                return operands
            case (("EMPTY_DICT" | "DICT"), _):
                return _set_entries({}, operands)
            case (("SETITEM" | "SETITEMS"), [dict() | Instance() as target, *flat]):
                _set_entries(target.entries if isinstance(target, Instance) else target, flat)
                return target
            case (("APPEND" | "APPENDS" | "ADDITEMS"), [list() | Instance() as target, *items]):
                (target.items if isinstance(target, Instance) else target).extend(items)
                return target
            case "BUILD", [Instance() as target, state]:
                target.state = state
                return target
            case "BUILD", [Reference() as target, _]:
                return target
            case (("REDUCE" | "NEWOBJ" | "NEWOBJ_EX"), [maker, args, *_]):
                return Instance(maker, args if isinstance(args, tuple) else (args,))
            case "OBJ", [maker, *args]:
                return Instance(maker, tuple(args))
            case "INST", _:
                return Instance(_global(argument), tuple(operands))
            case "GLOBAL", _:
                return _global(argument)
            case "STACK_GLOBAL", [str() as module, str() as qualified]:
                return Global(module, qualified)
            case (("EXT1" | "EXT2" | "EXT4"), _):
                return Global("copyreg", f"extension {argument}")
            case (("BINPERSID" | "PERSID"), _):
                self.references.append(Reference(operands[0] if operands else argument))
                return self.references[-1]
            case _, [] if name in _CONSTANTS or argument is not None:
                return _CONSTANTS.get(name, argument)
        raise ValueError(f"{name} is given the wrong things")


def _require_shallow(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"objects nested more than {MAX_NESTING:,} levels deep")


def _global(text: str) -> Global:
    module, _, name = text.partition(" ")
    return Global(module, name)


def _set_entries(entries: dict[Any, Any], flat: list[Any]) -> dict[Any, Any]:
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        simple = type(key) is str or (type(key) is int and abs(key) < 2**32)
        entries[key if simple else Instance(None, (key,))] = value  # Hashing another key can take for ever.
    return entries


def as_mapping(value: object) -> dict[Any, Any]:
    """Return the entries of a dict or of any subclass, such as OrderedDict, and none for anything else."""
    if not isinstance(value, Instance):
        return value if isinstance(value, dict) else {}
    match value.args:
        case [list() as pairs] if not value.entries:  # As Python 2 wrote an OrderedDict.
            return {p[0]: p[1] for p in pairs if isinstance(p, (list, tuple)) and len(p) == 2 and type(p[0]) is str}
    return value.entries


def attributes(value: object) -> dict[Any, Any]:
    """Return the entries that unpickling would put in an object's `__dict__`."""
    match value:
        case Instance(state=dict() as state) | Instance(state=[dict() as state, _]):
            return state
        case Instance(args=[dict() as state, *_]):  # As torch.fx rebuilds a GraphModule.
            return state
    return {}


def class_of(value: Instance) -> Global | None:
    maker = value.maker
    if isinstance(maker, Global) and maker.name in ("_reconstructor", "__newobj__") and value.args:
        maker = value.args[0]
    match maker:
        case Reference(value=["module", Global() as cls, *_]):  # Legacy torch files add each class's source.
            return cls
    return maker if isinstance(maker, Global) else None
