"""A model's layers beside the time that they need on this machine, and the limit that follows."""

from collections import defaultdict
from collections.abc import Sequence

from shapeopt.runtime.benchmark import Layer, Limit
from shapeopt.runtime.layers import work
from shapeopt.runtime.layers.booking import BookedKernel
from shapeopt.runtime.layers.peaks import Peaks


class Needs:
    def __init__(self, kernels: Sequence[BookedKernel], input_bytes: int, peaks: Peaks) -> None:
        self._kernels, self._input_bytes, self._peaks = kernels, input_bytes, peaks
        # Weights stay in a cache from one run to the next only if all of them fit.
        held = input_bytes + sum(each.weight_bytes // each.kernel.calls for each in kernels)
        self._reading_rate = peaks.bytes_per_second(held)

    def layers(self) -> list[Layer]:
        alike: dict[object, list[BookedKernel]] = defaultdict(list)
        for each in self._kernels:
            alike[each.kind].append(each)
        return sorted(map(self._layer, alike.values()), key=lambda layer: -layer.milliseconds)

    def limit(self) -> Limit:
        products = [each for each in self._kernels if each.multiplications]
        count, multiplying = sum(each.multiplications for each in products), sum(map(self._multiplying, products))
        read = self._input_bytes + sum(each.weight_bytes for each in products)
        reading = read / self._reading_rate
        return Limit(
            1000 * max(sum(map(self._need, products)), reading),
            "multiplications" if multiplying > reading else "memory",
            count,
            count / multiplying if count else 0.0,
            read,
            self._reading_rate,
        )

    def _layer(self, alike: Sequence[BookedKernel]) -> Layer:
        return Layer(
            [each.name for each in alike],
            alike[0].kernel.operator,
            list(map(str, alike[0].shapes.inputs)),
            list(map(str, alike[0].shapes.outputs)),
            1000 * sum(each.seconds for each in alike),
            sum(each.multiplications for each in alike),
            1000 * sum(map(self._need, alike)),
            all(each.kernel.is_serial for each in alike),
        )

    def _multiplying(self, booked: BookedKernel) -> float:
        count = booked.multiplications
        return count and count / self._peaks.multiplications_per_second(booked.kernel.operator)

    def _need(self, booked: BookedKernel) -> float:
        """In seconds. A processor multiplies and moves data at the same time, so only the slower counts."""
        moved = work.bytes_moved(booked.kernel.operator, booked.kernel.shapes)
        moving = booked.kernel.calls * moved / self._peaks.bytes_per_second(moved)
        return max(self._multiplying(booked), booked.weight_bytes / self._reading_rate, moving)
