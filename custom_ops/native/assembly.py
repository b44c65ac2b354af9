"""Writes the body of one LLVM function, as text."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

_WEIGHTS = ', !prof !{{!"branch_weights", i32 {}, i32 {}}}'


def quoted(data: bytes) -> str:
    """An LLVM array constant, with its type."""
    escaped = data.hex("\\")
    return f'[{len(data)} x i8] c"\\{escaped}"' if data else "[0 x i8] zeroinitializer"


class Assembly:
    """Instructions in order. Variables live in memory until LLVM moves them to registers."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._variables: list[str] = []
        self._lines: list[str] = []

    def do(self, instruction: str) -> None:
        """Adds an instruction that has no result."""
        self._lines.append(f"  {instruction}")

    def let(self, instruction: str) -> str:
        """Adds an instruction and returns its result's name."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def variable(self, kind: str) -> str:
        """Reserves stack memory and returns a pointer to it."""
        name = f"%m{next(self._numbers)}"
        self._variables.append(f"  {name} = alloca {kind}")
        return name

    def label(self) -> str:
        """A name for a new block."""
        return f"b.{next(self._numbers)}"

    def leave(self, instruction: str, then: str | None = None) -> None:
        """Ends the block with `instruction`, and starts the block `then` or an unreachable one."""
        self.do(instruction)
        self._lines.append(f"{then or self.label()}:")

    def enter(self, label: str) -> None:
        """Falls through into a new block."""
        self.leave(f"br label %{label}", label)

    def choose(
        self,
        test: str,
        then: Callable[[], object],
        otherwise: Callable[[], object] = tuple,
        *,
        is_likely: bool | None = None,
    ) -> None:
        """Writes an if-else."""
        first, second, after = self.label(), self.label(), self.label()
        weights = (
            "" if is_likely is None else _WEIGHTS.format(*(1000, 1)[:: 1 if is_likely else -1])
        )
        self.leave(f"br i1 {test}, label %{first}, label %{second}{weights}", first)
        then()
        self.leave(f"br label %{after}", second)
        otherwise()
        self.enter(after)

    @contextlib.contextmanager
    def count(self, start: str, stop: str, step: int | str) -> Iterator[str]:
        """Writes a counted loop, and gives its counter."""
        counter, head, inside, after = self.variable("i64"), *(self.label() for _ in range(3))
        self.do(f"store i64 {start}, ptr {counter}")
        self.enter(head)
        index = self.let(f"load i64, ptr {counter}")
        more = self.let(f"icmp slt i64 {index}, {stop}")
        self.leave(f"br i1 {more}, label %{inside}, label %{after}", inside)
        yield index
        self.do(f"store i64 {self.let(f'add nsw i64 {index}, {step}')}, ptr {counter}")
        self.leave(f"br label %{head}", after)

    def define(self, signature: str) -> str:
        """The finished function."""
        return "\n".join([f"define {signature} {{", *self._variables, *self._lines, "}"])
