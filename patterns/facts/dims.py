"""Symbolic dimensions: polynomials with integer coefficients over unknown integers."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

# Past these a polynomial is given up, so that no graph can make the arithmetic explode.
MAX_TERMS, MAX_DEGREE, MAX_COEFFICIENT = 24, 8, 2**64
MAX_EXAMPLE = 2**40


@dataclass(eq=False, slots=True)
class Atom:
    """An unknown integer: an input's dimension, or a function that is no polynomial."""

    index: int
    example: int
    low: float = 0
    kind: str = ""
    arguments: tuple[Dim, ...] = ()
    equals: Dim | None = None  # What it was later proven to be, in older atoms.

    def __lt__(self, other: Atom) -> bool:
        return self.index < other.index


type Terms = dict[tuple[Atom, ...], int]


class Polynomial:
    """A dimension that is not a constant. Equal polynomials are equal in every run."""

    __slots__ = ("_hash", "atoms", "terms")

    def __init__(self, terms: Terms) -> None:
        if len(terms) > MAX_TERMS or any(
            len(factors) > MAX_DEGREE or abs(scale) > MAX_COEFFICIENT
            for factors, scale in terms.items()
        ):
            raise OverflowError("dimension too complex")
        self.terms = terms
        self.atoms = sorted({atom for factors in terms for atom in factors})
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Polynomial) and self.terms == other.terms)

    def __add__(self, other: Dim) -> Dim:
        total = dict(self.terms)
        for factors, scale in terms_of(other).items():
            total[factors] = total.get(factors, 0) + scale
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        total: Terms = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                factors = tuple(sorted(left + right))
                total[factors] = total.get(factors, 0) + a * b
        return _from_terms(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(
                [str(scale)] * (scale != 1 or not factors)
                + [f"{atom.kind or 'd'}{atom.index}" for atom in factors]
            )
            for factors, scale in sorted(self.terms.items(), reverse=True)
        )


type Dim = int | Polynomial
type Shape = tuple[Dim, ...]


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Polynomial) else {(): dim}


def _from_terms(terms: Terms) -> Dim:
    terms = {factors: scale for factors, scale in terms.items() if scale}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    scale: int = 1
    total: Dim = 1
    for dim in dims:
        if isinstance(dim, int):
            scale *= dim
        else:
            total = dim * total
    return total * scale


def atom_of(dim: Dim) -> Atom | None:
    """The atom that `dim` is, if it is nothing more."""
    if isinstance(dim, Polynomial) and dim.terms == {(dim.atoms[0],): 1}:
        return dim.atoms[0]
    return None


def example(dim: Dim, resize: Callable[[int], int] = int) -> int:
    """A plausible value, with each unknown's own passed through `resize`. It proves nothing."""
    if not isinstance(dim, Polynomial):
        return dim
    return sum(
        scale * math.prod(int(max(resize(atom.example), atom.low)) for atom in factors)
        for factors, scale in dim.terms.items()
    )


def low(dim: Dim) -> float:
    """A proven lower bound, or minus infinity."""
    if not isinstance(dim, Polynomial):
        return dim
    if any(atom.low < 0 for atom in dim.atoms):
        return -math.inf
    return sum(
        scale * math.prod(atom.low for atom in factors) if scale > 0 or not factors else -math.inf
        for factors, scale in dim.terms.items()
    )


def resolve(dim: Dim) -> Dim:
    """`dim` with all that was learnt about its atoms filled in."""
    while isinstance(dim, Polynomial):
        for atom in dim.atoms:
            if atom.equals is not None:
                break
        else:
            break
        dim = sum(
            scale * product(Polynomial({(a,): 1}) if a.equals is None else a.equals for a in atoms)
            for atoms, scale in dim.terms.items()
        )
    return dim


def divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial that gives `dividend` when multiplied by `divisor`, if there is one."""
    if divisor == 0:
        return None

    def leading(dim: Dim) -> tuple[tuple[Atom, ...], int]:
        return max(terms_of(dim).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    quotient: Dim = 0
    lead, lead_scale = leading(divisor)
    while dividend != 0:
        factors, scale = leading(dividend)
        rest = list(factors)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if scale % lead_scale:
            return None
        step = _from_terms({tuple(rest): scale // lead_scale})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def is_never_one(dim: Dim) -> bool:
    return low(dim) > 1 or math.gcd(*terms_of(dim).values()) > 1


def _factors(dim: Dim) -> set[Dim]:
    """Numbers of which one is zero exactly when `dim` is."""
    if isinstance(dim, Polynomial) and len(dim.terms) == 1:
        parts: set[Dim] = set()
        for atom in dim.atoms:
            parts.update(atom.arguments if atom.kind == "broadcast" else [Polynomial({(atom,): 1})])
        return {part for part in map(resolve, parts) if low(part) <= 0}
    return set() if low(dim) > 0 else {dim}


def zero_implies_zero(cause: Dim, effect: Dim) -> bool:
    """Whether `effect` is proven zero in every run in which `cause` is."""
    return _factors(cause) <= _factors(effect) or divide_exactly(effect, cause) is not None


def broadcast_members(*dims: Dim) -> set[Dim]:
    """The dimensions, other than 1, that these were broadcast from."""
    members: set[Dim] = set()
    for dim in dims:
        atom = atom_of(dim)
        members.update(map(resolve, atom.arguments) if atom and atom.kind == "broadcast" else [dim])
    return members - {1}


class Symbols:
    """Makes atoms, so that the same function of the same dimensions is the same atom."""

    def __init__(self) -> None:
        self.count = 0
        self.doubted_zero = False  # Something was left unproven because a dimension may be zero,
        self.doubted_sign = False  # or because a dividend may be negative,
        self.learnt_late = False  # and after that, one was found not to be.
        self.nonzero: set[Dim] = set()  # Sums. A lone atom has its own lower bound.
        self._known: dict[Hashable, Polynomial] = {}

    def fresh(
        self, example: int, low: float = 0, kind: str = "", arguments: Shape = ()
    ) -> Polynomial:
        """An integer that equals no other."""
        self.count, example = self.count + 1, min(example, MAX_EXAMPLE)
        return Polynomial({(Atom(self.count, example, low, kind, arguments),): 1})

    def apply(
        self, kind: str, arguments: Shape, example: int, low: float = 0, tag: Hashable = None
    ) -> Dim:
        """The value of the function named by `kind` and `tag`."""
        key = (kind, arguments, tag)
        if key not in self._known:
            self._known[key] = self.fresh(example, low, kind, arguments)
        self._known[key].atoms[0].example = min(example, MAX_EXAMPLE)  # It may have grown.
        return resolve(self._known[key])

    def equate(self, a: Dim, b: Dim) -> None:
        """Records that two dimensions are equal in every run that succeeds."""
        difference = resolve(a) - resolve(b)
        if not isinstance(difference, Polynomial):
            return
        newest = difference.atoms[-1]
        scale = difference.terms.get((newest,), 0)
        if sum(newest in factors for factors in difference.terms) == 1:
            value = divide_exactly(Polynomial({(newest,): 1}) * scale - difference, scale)
            # Keep the atom when its sign is known and that of its replacement is not.
            if value is not None and low(value) >= min(newest.low, 0):
                if low(value) > 0:
                    self.exclude_zero(Polynomial({(newest,): 1}))
                newest.equals = value

    def exclude_zero(self, dim: Dim) -> None:
        """Records that a dimension is not zero in any run that succeeds."""
        if len(terms_of(dim)) > 1 and dim not in self.nonzero:
            self.nonzero.add(dim)
            self.learnt_late |= self.doubted_zero
        for factor in (dim, *_factors(dim)):
            if isinstance(factor, Polynomial) and len(factor.terms) == 1:
                for atom in factor.atoms:
                    if atom.low == 0:
                        atom.low = 1
                        self.learnt_late |= self.doubted_zero

    def require_at_least(self, dim: Dim, least: int, room: int) -> None:
        """Records a lower bound that holds in every run that succeeds, if it is one atom's.

        An input's example that proves too small becomes `room` times its bound.
        """
        offset = terms_of(dim).get((), 0)
        atom, least = atom_of(dim - offset), least - offset
        if atom is None or atom.low >= least:
            return
        self.learnt_late |= self.doubted_sign or (self.doubted_zero and atom.low <= 0 < least)
        atom.low = least
        if not atom.kind and atom.example < least:
            atom.example, self.learnt_late = min(room * least, MAX_EXAMPLE), True
        if atom.kind == "div" and least > 0:
            dividend, divisor = map(resolve, atom.arguments)
            if isinstance(divisor, int) and divisor > 0:
                self.require_at_least(dividend, least * divisor, room)

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1 or isinstance(b, int):
            return b
        if isinstance(a, int):
            return a
        members = broadcast_members(a, b)
        members = {dim for dim in members if not _is_capped(dim, members)}
        if len(members) == 1:
            return members.pop()
        if len(members) > MAX_TERMS:
            return self.fresh(max(example(a), example(b)))
        least = int(all(low(dim) > 0 for dim in members))
        return self.apply("broadcast", _ordered(members), max(map(example, members)), least)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if low(b - a) >= 0:
            return a
        if low(a - b) >= 0:
            return b
        return self.apply("min", _ordered([a, b]), min(example(a), example(b)), min(low(a), low(b)))

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if low(b - a) >= 0:
            return b
        if low(a - b) >= 0:
            return a
        return self.apply("max", _ordered([a, b]), max(example(a), example(b)), max(low(a), low(b)))

    def divide(self, a: Dim, b: Dim) -> Dim:
        """Integer division that rounds towards zero, as Div does."""
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
        if (exact := divide_exactly(a, b)) is not None:
            return exact
        offset = terms_of(a).get((), 0)
        rest = a - offset
        rounds_down = isinstance(b, int) and b > 0 and low(a) >= 0 and low(rest) >= 0
        self.doubted_sign |= isinstance(b, int) and low(a) < 0
        inner = atom_of(rest)
        if inner and inner.kind == "div":
            dividend, divisor = map(resolve, inner.arguments)
            is_plain = rounds_down and isinstance(divisor, int) and divisor > 0
            if not offset or (is_plain and low(dividend) >= 0):
                return self.divide(dividend + offset * divisor, divisor * b)
        # One spelling for equal quotients: exporters and convolutions each have their own.
        if rounds_down and isinstance(b, int) and not 0 <= offset < b:
            return self.divide(rest + offset % b, b) + offset // b
        sign_known = low(b) >= 0 and low(a) > -max(low(b), 1)
        guess = int(example(a) / (example(b) or 1))
        quotient = self.apply("div", (a, b), guess, 0 if sign_known else -math.inf)
        if rounds_down and isinstance(b, int) and (atom := atom_of(quotient)):
            atom.low = max(atom.low, low(a) // b)
        return quotient

    def steps(self, length: Dim, step: int) -> Dim:
        """How many of 0, step, 2 * step... lie below `length`. `step` is positive."""
        length = self.maximum(length, 0)
        exact = divide_exactly(length, step)
        return self.divide(length + (step - 1), step) if exact is None else exact


def _ordered(dims: Iterable[Dim]) -> Shape:
    return tuple(sorted(dims, key=lambda dim: sorted(terms_of(dim).items())))


def _is_capped(dim: Dim, others: set[Dim]) -> bool:
    """Whether `dim` is min(n, limit) for an n in `others`: the two broadcast only to n."""
    atom = atom_of(dim)
    if atom is None or atom.kind != "min":
        return False
    limit, length = atom.arguments
    return isinstance(limit, int) and limit > 0 and resolve(length) in others
