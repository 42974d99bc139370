"""This machine's read bandwidth and 8-bit integer peak, which bound decoding and prefill."""

import argparse
import platform
from contextlib import closing

from drivers import Driver, compiled

STREAMS = (1, 2, 4, 8)  # A thread's.
PREFETCHES = (0, 1024, 4096)  # Bytes ahead; with 0, only the hardware prefetches.
MEMORY = 1 << 30  # Far beyond a last-level cache.


class Ceilings(Driver):
    """Each figure is the best of its tries, since a disturbance can only lower it."""

    def __init__(self, threads: int, pages: str = "huge") -> None:
        native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
        super().__init__([compiled("ceilings.cpp", native, "-pthread"), threads, MEMORY, pages])

    def read(self, streams: int) -> float:
        """Bytes a second."""
        return max(self.ask("read", streams, ahead)[0] for ahead in PREFETCHES)

    def bandwidth(self) -> float:
        return max(map(self.read, STREAMS))

    def peak(self) -> float:
        """Operations a second."""
        return max(self.ask("multiply")[0] for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with closing(Ceilings(args.threads)) as huge, closing(Ceilings(args.threads, "small")) as small:
        for probe in (huge, small):
            probe.peak()  # Waits until it has its memory.
        rounds = [
            [*map(huge.read, STREAMS), *map(small.read, STREAMS), huge.peak()]
            for _ in range(args.rounds)
        ]
    *reads, peak = (max(figure) / 1e9 for figure in zip(*rounds, strict=True))
    print("GB/s, by streams a thread:", *STREAMS)
    print("huge pages:", *(f"{rate:.1f}" for rate in reads[: len(STREAMS)]))
    print("small pages:", *(f"{rate:.1f}" for rate in reads[len(STREAMS) :]))
    print(f"integer peak: {peak:,.0f} billion operations a second")


if __name__ == "__main__":
    main()
