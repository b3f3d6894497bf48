"""Builds a Lark terminal for exactly the numbers within given bounds, where llguidance's are inexact."""

import math
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

PLACES = 40  # bounds are rounded inwards to this many decimal places
# A model that is denied 0 writes zeros for as long as it may, so their number is limited.
SMALLEST_PLAIN = Fraction(1, 10**12)
LARGEST = Fraction(10**309)  # no float reaches it, so no bound need lie further out
EXPONENTS = range(-300, 308)
FRACTION = r"(\.[0-9]+)?"

Bound = Fraction | None


def limits(parts: Iterable[dict[str, Any]], integer: bool) -> tuple[Bound, Bound]:
    """The least and the greatest number that all these schemas allow."""

    def inclusive(bound: float, inwards: int) -> Fraction:
        """Clients read a number as a float, so it must differ from an exclusive bound as a float too."""
        exact = max(-LARGEST, min(LARGEST, Fraction(Decimal(repr(bound)))))
        if not inwards:
            return exact
        if integer or abs(exact) >= 10**308:
            return Fraction(math.floor(exact) + 1 if inwards > 0 else math.ceil(exact) - 1)
        return Fraction(repr(math.nextafter(bound, inwards * math.inf)))

    def found(**keywords: int) -> list[Fraction]:
        return [inclusive(part[key], step) for part in parts for key, step in keywords.items() if key in part]

    least, most = found(minimum=0, exclusiveMinimum=1), found(maximum=0, exclusiveMaximum=-1)
    return max(least, default=None), min(most, default=None)


def digits(scaled: int, places: int) -> tuple[str, str]:
    """The digits before and after the decimal point, without trailing zeros."""
    whole, fraction = divmod(scaled, 10**places)
    return str(whole), str(fraction).zfill(places).rstrip("0")


def at_most(whole: str, fraction: str, tail: str) -> str:
    """A regex for the numbers up to `whole.fraction`. `tail` matches any fraction, or is empty."""
    size = len(whole)
    options = [f"(0|[1-9][0-9]{{0,{size - 2}}}){tail}"] if size > 1 else []
    for n, digit in enumerate(map(int, whole)):
        if digit > (lowest := int(n == 0 and size > 1)):
            options.append(f"{whole[:n]}[{lowest}-{digit - 1}][0-9]{{{size - n - 1}}}{tail}")
    after = "0*"  # what may follow the digits so far, built from the last
    for digit in map(int, reversed(fraction)):
        after = f"([0-{digit - 1}][0-9]*|{digit}{after})?" if digit else f"(0{after})?"
    after = after.removesuffix("?") if fraction else "0+"
    return "|".join([*options, rf"{whole}(\.{after})?" if tail else whole])


def at_least(whole: str, fraction: str, tail: str) -> str:
    """A regex for the numbers from `whole.fraction` up."""
    size = len(whole)
    options = [f"[1-9][0-9]{{{size},}}{tail}"]
    decisive = whole if fraction else whole.rstrip("0")
    for n, digit in enumerate(map(int, decisive)):
        if digit < 9:
            options.append(f"{whole[:n]}[{digit + 1}-9][0-9]{{{size - n - 1}}}{tail}")
    if not fraction:
        return "|".join([*options, f"{decisive}[0-9]{{{size - len(decisive)}}}{tail}"])
    after = "[0-9]*"
    for digit in map(int, reversed(fraction)):
        after = f"([{digit + 1}-9][0-9]*|{digit}{after})" if digit < 9 else f"9{after}"
    return "|".join([*options, rf"{whole}\.{after}"])


def unsigned(least: Fraction, most: Bound, places: int) -> list[str]:
    """The terminal for the range's numbers without an exponent, in a list that is empty if it has none."""
    low, tail = math.ceil(least * 10**places), FRACTION if places else ""
    terms = [at_least(*digits(low, places), tail)]
    if most is not None:
        if (high := math.floor(most * 10**places)) < low:
            return []
        terms = [*(terms if low else []), at_most(*digits(high, places), tail)]
    return [f"({' & '.join(f'/{term}/' for term in terms)})"]


def scientific(least: Fraction, most: Bound) -> list[str]:
    """The terminal for numbers with an exponent that keeps them in range whatever their mantissa is."""

    def power_below(bound: Fraction) -> int:
        guess = len(str(bound.numerator)) - len(str(bound.denominator))
        return guess - (Fraction(10) ** guess > bound)

    if most == 0:
        return []
    low = max(EXPONENTS[0], -power_below(1 / least)) if least else EXPONENTS[0]
    high = EXPONENTS[-1] if most is None else min(EXPONENTS[-1], power_below(most) - 1)
    powers = [f'"+"? "0"? {term}' for term in unsigned(Fraction(max(low, 0)), Fraction(high), 0)]
    powers += [f'"-" "0"? {term}' for term in unsigned(Fraction(max(-high, 1)), Fraction(-low), 0)]
    return [f"/[1-9]{FRACTION}[eE]/ ({' | '.join(powers)})"] if powers else []


def number_terminal(least: Bound, most: Bound, integer: bool) -> str:
    """Returns "" if no number lies within the bounds."""

    def magnitudes(low: Fraction, high: Bound) -> list[str]:
        if high is not None and high < low:
            return []
        if integer:
            return unsigned(low, high, 0)
        plain = unsigned(low and max(low, SMALLEST_PLAIN), high, PLACES)
        # A model that has begun 2.5 where only 2.5e-1 will do keeps adding digits for ever.
        needs_no_exponent = low <= 1 and (high is None or high >= 10)
        return plain + (scientific(low, high) if needs_no_exponent or not plain else [])

    options = magnitudes(max(least or Fraction(0), Fraction(0)), most)
    nearest = max(-(most or Fraction(0)), Fraction(1, 10**PLACES))  # so that there is no -0
    options += [f'"-" {term}' for term in magnitudes(nearest, None if least is None else -least)]
    return " | ".join(options)
