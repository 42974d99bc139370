"""A terminal in memory. pyte works out what its screen shows."""

import io

import pyte


class Terminal(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, columns=80, lines=24):
        self.screen = pyte.HistoryScreen(columns, lines, history=10_000)
        self._stream = pyte.Stream(self.screen)
        self.written = []

    def isatty(self):
        return True

    def write(self, text):
        self.written.append(text)
        self._stream.feed(text.replace("\n", "\r\n"))
        return len(text)

    def cells(self):
        """Each row up to the cursor's, with those that scrolled away."""
        screen = self.screen
        rows = [*screen.history.top, *(screen.buffer[y] for y in range(screen.cursor.y + 1))]
        return [[row[x] for x in range(screen.columns)] for row in rows]

    def rows(self):
        return ["".join(cell.data for cell in row).rstrip() for row in self.cells()]

    def text_with(self, **style):
        """The characters with these of pyte's attributes, such as bold=True or fg="cyan"."""
        cells = (cell for row in self.cells() for cell in row)
        return "".join(c.data for c in cells if style.items() <= c._asdict().items())
