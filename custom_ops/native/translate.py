"""Translates native Python (see `language`) to LLVM assembly."""

import ast
import builtins
import functools
import inspect
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from onnxfuse.custom_ops.native import moves
from onnxfuse.custom_ops.native.assembly import Assembly, quoted
from onnxfuse.custom_ops.native.language import WORD, fields, is_struct, item_kind, size_of

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}
_hints = functools.cache(typing.get_type_hints)


def symbol_of(function: Callable[..., Any]) -> str:
    """The name under which a native function is linked."""
    return f"onnxfuse_{function.__module__.rpartition('.')[2]}_{function.__name__}"


def translate(exported: Iterable[Callable[..., Any]]) -> str:
    """A module with the functions `exported` and everything that they use."""
    module = _Module(list(exported))
    public, text = set(module.functions), []
    for function in module.functions:  # grows as calls are found
        text.append(_Function(module, function).text("" if function in public else "internal "))
    return "\n".join([*module.declarations.values(), *text])


class _Module:
    def __init__(self, functions: list[Callable[..., Any]]) -> None:
        self.functions = functions
        self.declarations: dict[object, str] = {}

    def use(self, function: Callable[..., Any]) -> str:
        if function not in self.functions:
            self.functions.append(function)
        return f"@{symbol_of(function)}"

    def literal(self, data: bytes) -> str:
        name = f"@text{len(self.declarations)}"
        constant = f"{name} = private constant {quoted(data + bytes(1))}"
        return self.declarations.setdefault(data, constant).split()[0]


@functools.cache
def _definitions(path: str) -> dict[str, ast.FunctionDef]:
    tree = ast.parse(Path(path).read_bytes())
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class _Word(NamedTuple):
    name: str
    kind: Any = int


class _Function:
    def __init__(self, module: _Module, function: Callable[..., Any]) -> None:
        self.module, self.function, self.out = module, function, Assembly()
        self.variables: dict[str, _Word] = {}
        self.loops: list[tuple[str, str]] = []
        self.outside = vars(builtins) | function.__globals__

    def text(self, linkage: str) -> str:
        definition = _definitions(inspect.getfile(self.function))[self.function.__name__]
        hints = _hints(self.function)
        names = [argument.arg for argument in definition.args.args]
        for name in names:
            self.set(name, _Word(f"%{name}", hints[name]))
        self.run(definition.body[ast.get_docstring(definition) is not None :])
        self.out.do("ret i64 0")
        parameters = ", ".join(f"i64 %{name}" for name in names)
        return self.out.define(f"{linkage}i64 @{symbol_of(self.function)}({parameters}) nounwind")

    def unsupported(self, node: ast.AST) -> SyntaxError:
        return SyntaxError(f"not native code, in {self.function.__name__}: {ast.unparse(node)}")

    def set(self, name: str, value: _Word) -> None:
        if name not in self.variables:
            self.variables[name] = _Word(self.out.variable("i64"), value.kind)
        self.out.do(f"store i64 {value.name}, ptr {self.variables[name].name}")

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        out = self.out
        match node:
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                words = [self.value(value) for value in values]
                for target, word in zip(targets, words, strict=True):
                    self.assign(target, word)
            case ast.Assign(targets, value):
                word = self.value(value)
                for target in targets:
                    self.assign(target, word)
            case ast.AugAssign(target, operator, value):
                self.assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.If(test, then, otherwise):
                out.choose(self.truth(test), lambda: self.run(then), lambda: self.run(otherwise))
            case ast.While(test, body, []):
                self.loop(lambda: self.truth(test), body, lambda: None)
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                self.count(name, bounds, body)
            case ast.Break() | ast.Continue():
                out.leave(f"br label %{self.loops[-1][isinstance(node, ast.Break)]}")
            case ast.Return(value):
                out.leave(f"ret i64 {self.value(value).name if value else 0}")
            case _:
                raise self.unsupported(node)

    def loop(self, test: Callable[[], str], body: list[ast.stmt], step: Callable[[], None]) -> None:
        out = self.out
        head, inside, again, after = (out.label() for _ in range(4))
        out.enter(head)
        out.leave(f"br i1 {test()}, label %{inside}, label %{after}", inside)
        self.loops.append((again, after))
        self.run(body)
        self.loops.pop()
        out.enter(again)
        step()
        out.leave(f"br label %{head}", after)

    def count(self, name: str, bounds: list[ast.expr], body: list[ast.stmt]) -> None:
        step = ast.literal_eval(bounds[2]) if len(bounds) == 3 else 1
        start, stop = [_Word("0"), *map(self.value, bounds[:2])][-2:]
        self.set(name, start)
        counter, order = ast.Name(name), "slt" if step > 0 else "sgt"
        self.loop(
            lambda: self.out.let(f"icmp {order} i64 {self.value(counter).name}, {stop.name}"),
            body,
            lambda: self.statement(ast.AugAssign(counter, ast.Add(), ast.Constant(step))),
        )

    def assign(self, target: ast.expr, value: _Word) -> None:
        if isinstance(target, ast.Name):
            self.set(target.id, value)
            return
        place, is_inline = self.place(target)
        if is_inline:
            raise self.unsupported(target)
        self.out.do(f"store i64 {value.name}, ptr {place.name}")

    def place(self, node: ast.expr) -> tuple[_Word, bool]:
        """Where a field or item is, and whether it stands there whole instead of as a word."""
        match node:
            case ast.Attribute(owner, name):
                base = self.value(owner)
                field = fields(base.kind)[name]
                size, index, kind, is_inline = 1, str(field.offset), field.kind, bool(field.count)
            case ast.Subscript(owner, position) if (base := self.value(owner)).kind is not bytes:
                kind = item_kind(base.kind)
                size, index, is_inline = size_of(kind), self.value(position).name, is_struct(kind)
            case _:
                raise self.unsupported(node)
        pointer = f"getelementptr [{size} x i8], ptr {self.pointer(base)}, i64 {index}"
        return _Word(self.out.let(pointer), kind), is_inline

    def pointer(self, word: _Word) -> str:
        return self.out.let(f"inttoptr i64 {word.name} to ptr")

    def word(self, instruction: str, kind: Any = int) -> _Word:
        return _Word(self.out.let(instruction), kind)

    def truth(self, node: ast.expr) -> str:
        return self.out.let(f"icmp ne i64 {self.value(node).name}, 0")

    def static(self, node: ast.expr) -> Any:
        """What a name outside the function means, or None."""
        match node:
            case ast.Name(name) if name not in self.variables:
                return self.outside[name]
            case ast.Attribute(owner, name) if (found := self.static(owner)) is not None:
                return getattr(found, name)
            case ast.Subscript(ast.Name("list"), item):
                return list[self.static(item)]  # type: ignore[misc]
            case ast.Constant(value):
                return value
        return None

    def value(self, node: ast.expr) -> _Word:
        match self.static(node):
            case int(number):
                return _Word(str(int(number)))
            case bytes(text):
                return self.word(f"ptrtoint ptr {self.module.literal(text)} to i64", bytes)
            case FunctionType() as function:
                return self.word(f"ptrtoint ptr {self.module.use(function)} to i64")
        match node:
            case ast.Name(name):
                return self.word(
                    f"load i64, ptr {self.variables[name].name}", self.variables[name].kind
                )
            case ast.Attribute() | ast.Subscript():
                place, is_inline = self.place(node)
                read = (
                    f"ptrtoint ptr {place.name} to i64"
                    if is_inline
                    else f"load i64, ptr {place.name}"
                )
                return self.word(read, place.kind)
            case ast.BinOp(left, operator, right):
                operands = f"{self.value(left).name}, {self.value(right).name}"
                return self.word(f"{_ARITHMETIC[type(operator)]} i64 {operands}")
            case ast.UnaryOp(ast.USub(), operand):
                return self.word(f"sub i64 0, {self.value(operand).name}")
            case ast.UnaryOp(ast.Not(), operand):
                return self.value(ast.Compare(operand, [ast.Eq()], [ast.Constant(0)]))
            case ast.Compare(left, operators, rights):
                words, holds = [self.value(side).name for side in (left, *rights)], "true"
                for order, a, b in zip(operators, words, words[1:], strict=False):
                    pair = self.out.let(f"icmp {_COMPARISONS[type(order)]} i64 {a}, {b}")
                    holds = self.out.let(f"and i1 {holds}, {pair}")
                return self.word(f"zext i1 {holds} to i64")
            case ast.BoolOp(junction, [first, *others]):
                rest = ast.BoolOp(junction, others) if len(others) > 1 else others[0]
                known = self.value(first)
                sides = [lambda: self.value(rest), lambda: known]
                test = self.out.let(f"icmp ne i64 {known.name}, 0")
                return self.either(test, *sides[:: 1 if isinstance(junction, ast.And) else -1])
            case ast.IfExp(test, then, otherwise):
                return self.either(
                    self.truth(test), lambda: self.value(then), lambda: self.value(otherwise)
                )
            case ast.Call(called, arguments, []):
                return self.call(self.static(called), arguments)
        raise self.unsupported(node)

    def either(self, test: str, then: Callable[[], _Word], otherwise: Callable[[], _Word]) -> _Word:
        name = self.out.label()
        self.out.choose(test, lambda: self.set(name, then()), lambda: self.set(name, otherwise()))
        return self.value(ast.Name(name))

    def call(self, function: Any, nodes: list[ast.expr]) -> _Word:
        if function.__module__ in ("builtins", size_of.__module__):
            return self.intrinsic(function.__name__, nodes)
        if len(nodes) != function.__code__.co_argcount:
            raise TypeError(f"{self.function.__name__} calls {function.__name__} wrongly")
        return self.invoke(self.module.use(function), nodes, _hints(function)["return"])

    def invoke(self, target: str, nodes: list[ast.expr], kind: Any = int) -> _Word:
        arguments = ", ".join(f"i64 {self.value(node).name}" for node in nodes)
        return self.word(f"call i64 {target}({arguments})", kind)

    def intrinsic(self, name: str, nodes: list[ast.expr]) -> _Word:
        out = self.out
        match name, nodes:
            case (("min" | "max"), [_, _]):
                return self.invoke(f"@llvm.s{name}.i64", nodes)
            case "abs", [operand]:
                return self.word(f"call i64 @llvm.abs.i64(i64 {self.value(operand).name}, i1 0)")
            case "size_of", [kind]:
                return _Word(str(size_of(self.static(kind))))
            case "view", [kind, operand]:
                return _Word(self.value(operand).name, self.static(kind))
            case "local", [kind, count]:
                item = f"[{size_of(self.static(kind)) // WORD} x i64]"
                if isinstance(number := self.static(count), int):
                    memory = out.variable(f"[{number} x {item}]")
                else:
                    memory = out.let(f"alloca {item}, i64 {self.value(count).name}")
                return self.word(f"ptrtoint ptr {memory} to i64", list[self.static(kind)])  # type: ignore[misc]
            case "call", [target, *arguments]:
                return self.invoke(self.pointer(self.value(target)), arguments)
            case "libc", [ast.Constant(str(symbol)), *arguments]:
                parameters = ", ".join("i64" for _ in arguments)
                self.module.declarations[symbol] = f"declare i64 @{symbol}({parameters}) nobuiltin"
                return self.invoke(f"@{symbol}", arguments)
            case "int32", [operand]:
                half = out.let(f"trunc i64 {self.value(operand).name} to i32")
                return self.word(f"sext i32 {half} to i64")
            case "peek", [address, ast.Constant(int(size))]:
                raw = out.let(f"load i{size * 8}, ptr {self.pointer(self.value(address))}, align 1")
                return self.word(f"sext i{size * 8} {raw} to i64") if size < WORD else _Word(raw)
            case "poke", [address, ast.Constant(int(size)), operand]:
                raw = self.value(operand).name
                raw = out.let(f"trunc i64 {raw} to i{size * 8}") if size < WORD else raw
                out.do(f"store i{size * 8} {raw}, ptr {self.pointer(self.value(address))}, align 1")
                return _Word("0")
            case "move", [*places, width, ast.Constant(int(count))]:
                words = (self.value(node).name for node in (width, *places))
                moves.move(out, count, *words, widths=(4, 2, 8, 1))
                return _Word("0")
            case "fill", _:
                moves.fill(out, *(self.value(node).name for node in nodes))
                return _Word("0")
            case "transpose", [*places, ast.Constant(int(size)), ast.Constant(int(side))]:
                moves.transpose(out, size, side, *(self.value(place).name for place in places))
                return _Word("0")
            case (("weave" | "unweave"), _):
                words = (self.value(node).name for node in nodes)
                return _Word(moves.weave(out, name == "weave", *words))
            case "exchange", [word, operand]:
                place, new = self.pointer(self.value(word)), self.value(operand).name
                return self.word(f"atomicrmw xchg ptr {place}, i64 {new} acq_rel")
            case "increment", [counter]:
                return self.word(
                    f"atomicrmw add ptr {self.pointer(self.value(counter))}, i64 1 acq_rel"
                )
        raise self.unsupported(ast.Call(ast.Name(name), nodes, []))
