"""What drawing Markdown adds to each token, and to the start, against writing the raw text."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time

from foveal.cli.console import printable, write
from foveal.cli.render.screen import Screen

SECTION = """\
## The pump

The **main valve** must be opened *slowly*, and `pressure_limit` checked before the pump starts. \
If the gauge passes the red mark, close it again and wait until the line has drained, which takes \
about ten minutes in summer and rather longer in winter.

1. Open the **inlet**, and check that nothing leaks.
2. Start the motor.

| Part | Hours |
|---|--:|
| Seal | 200 |
| Bearing | 1,500 |

```python
def is_safe(pressure: float) -> bool:
    return pressure < 4.5  # In bar.
```

"""
START = """
import sys, time, foveal.cli
start = time.perf_counter()
from foveal.cli.render.screen import Screen
Screen(sys.stderr).feed("The")
print(time.perf_counter() - start)
"""


def seconds_a_token(sections: int, is_drawn: bool) -> float:
    pieces = re.findall("(?s).{1,4}", SECTION * sections)  # A token is about four characters.
    with open(os.devnull, "w", encoding="utf-8") as file:  # noqa: PTH123
        show = Screen(file).feed if is_drawn else lambda text: write(printable(text), file)
        start = time.perf_counter()
        for piece in pieces:
            show(piece)
        return (time.perf_counter() - start) / len(pieces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = range(parser.parse_args().rounds)
    os.environ.update(COLUMNS="100", LINES="40")
    tokens = len(SECTION) // 4
    print(f"First section, with its imports: {seconds_a_token(1, True) * tokens * 1e3:.0f} ms")
    for sections in (4, 160):
        raw, drawn = (
            statistics.median(seconds_a_token(sections, is_drawn) for _ in rounds) * 1e6
            for is_drawn in (False, True)
        )
        print(f"{sections * tokens} tokens: {drawn:.0f} us each drawn, {raw:.0f} us raw")
    command = [sys.executable, "-c", START]
    starts = [float(subprocess.check_output(command, stderr=subprocess.DEVNULL)) for _ in rounds]
    print(f"Before the first token: {statistics.median(starts) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
