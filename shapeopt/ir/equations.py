"""The equation of an Einsum."""

from collections.abc import Sequence

Labels = Sequence[str | int]  # a number stands for an axis of the ellipsis, counted from its end


def einsum_labels(equation: str, ranks: Sequence[int]) -> list[Labels]:
    """The labels of each operand's axes, and then those of the result's."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(label for label in operands if label.isalpha() and operands.count(label) == 1))
    terms = operands.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    parts = (term.partition("...") for term in (*terms, result))
    return [
        [*before, *range(-count if dots else 0, 0), *after]
        for (before, dots, after), count in zip(parts, (*spare, max(spare)))
    ]
