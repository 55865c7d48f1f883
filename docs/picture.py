"""Run raytop in a real tmux, and save what its screen shows as a PNG.

    make picture                                               the README's picture
    python docs/picture.py -s 80x24 -k '2 Down Enter' -o gpu.png -- --demo 128
    python docs/picture.py -k '2 gpus.png 3 jobs.png sleep:5' -o later.png

Needs tmux, Pillow and the DejaVu fonts.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import unicodedata
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).resolve().parent.parent
WIDTH, HEIGHT, FONT_SIZE, BASELINE, MARGIN = 10, 20, 16.5, 15, 12
DARK = (
    "282c34 e06c75 98c379 e5c07b 61afef c678dd 56b6c2 c8ccd4 "
    "6b7280 ff7b86 b1e18b efcb8b 7cc0ff e48bff 63d4e0 ffffff d8dce4 15171c"
)
LIGHT = (
    "000000 c01c28 1a7f37 9a6700 0550ae 8250df 1b7c83 d0d0d0 "
    "6e7781 e5534b 2da44e bf8700 218bff a475f9 3192aa ffffff 1f2328 ffffff"
)
FOREGROUND, BACKGROUND = 16, 17
ATTRIBUTES = {1: "bold", 2: "dim", 4: "underline", 7: "reverse"}
RESETS = {22: ("bold", "dim"), 24: ("underline",), 27: ("reverse",), 39: ("fg",), 49: ("bg",)}
# The arms of each line character: up, down, left and right.
LINES = dict(
    zip("─│┌┐└┘├┤┬┴┼╭╮╰╯╴╵╶╷", "lr ud dr dl ur ul udr udl dlr ulr udlr dr dl ur ul l u r d".split())
)
HEAVY = dict(zip("━┃┏┓┗┛┣┫┳┻╋╸╹╺╻", "─│┌┐└┘├┤┬┴┼╴╵╶╷"))
# The filled quarters: 1 and 2 above, 3 and 4 below.
QUADRANTS = dict(zip("▖▗▘▙▚▛▜▝▞▟▀▐", "3 4 1 134 14 123 124 2 23 234 12 24".split()))
BRAILLE_DOTS = [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3)]


def restyled(style, parameters):
    """`style` after one SGR sequence. A colour is a palette number or (red, green, blue)."""
    style = dict(style)
    codes = [int(code.split(":")[0] or 0) for code in parameters.split(";")]
    while codes:
        code = codes.pop(0)
        if code == 0:
            style.clear()
        elif code in ATTRIBUTES:
            style[ATTRIBUTES[code]] = True
        elif code in RESETS:
            style = {name: value for name, value in style.items() if name not in RESETS[code]}
        elif code in (38, 48):
            indexed = codes.pop(0) == 5
            colour = codes.pop(0) if indexed else (codes.pop(0), codes.pop(0), codes.pop(0))
            style["fg" if code == 38 else "bg"] = colour
        elif code >= 30 and code % 10 < 8:
            style["fg" if code // 10 in (3, 9) else "bg"] = code % 10 + (8 if code >= 90 else 0)
    return style


def cells(capture):
    """(column, row, character, its width, style) of the output of `capture-pane -e`."""
    style = {}
    for row, line in enumerate(capture.split("\n")):
        column = 0
        for parameters, character in re.findall(r"\x1b\[([\d;:]*)m|([^\x00-\x1f])", line):
            if not character:
                style = restyled(style, parameters)
            elif not unicodedata.combining(character):
                width = 2 if unicodedata.east_asian_width(character) in "WF" else 1
                yield column, row, character, width, style
                column += width


def mix(front, back, share):
    return tuple(round(a * share + b * (1 - share)) for a, b in zip(front, back))


def shapes(character):
    """The rectangles of a line, block or braille character. A font's would leave seams."""
    code = ord(character)
    if 0x2581 <= code <= 0x2588:
        return [(0, round(HEIGHT * (0x2588 - code) / 8), WIDTH, HEIGHT)]
    if 0x2589 <= code <= 0x258F:
        return [(0, 0, round(WIDTH * (0x2590 - code) / 8), HEIGHT)]
    x, y = WIDTH // 2, HEIGHT // 2
    if character in QUADRANTS:
        corners = {"1": (0, 0), "2": (x, 0), "3": (0, y), "4": (x, y)}
        return [(a, b, a + x, b + y) for a, b in map(corners.get, QUADRANTS[character])]
    if 0x2800 <= code <= 0x28FF:
        dots = [dot for bit, dot in enumerate(BRAILLE_DOTS) if code >> bit & 1]
        return [(a * 5 + 1, b * 5 + 1, a * 5 + 4, b * 5 + 4) for a, b in dots]
    if HEAVY.get(character, character) in LINES:
        edge = 1 if character in HEAVY else 0
        left, top, right, bottom = x - edge, y - edge, x + edge + 1, y + edge + 1
        arms = {
            "u": (left, 0, right, bottom),
            "d": (left, top, right, HEIGHT),
            "l": (0, top, right, bottom),
            "r": (left, top, WIDTH, bottom),
        }
        return [arms[arm] for arm in LINES[HEAVY.get(character, character)]]
    return None


class Painter:
    def __init__(self, light):
        self.palette = [tuple(bytes.fromhex(rgb)) for rgb in (LIGHT if light else DARK).split()]
        try:
            self.plain = ImageFont.truetype("DejaVuSansMono.ttf", FONT_SIZE)
            self.bold = ImageFont.truetype("DejaVuSansMono-Bold.ttf", FONT_SIZE)
        except OSError:
            sys.exit("picture: install DejaVu Sans Mono (Debian: fonts-dejavu-core)")

    def rgb(self, colour, default):
        if colour is None or isinstance(colour, tuple):
            return colour or self.palette[default]
        if colour < 16:
            return self.palette[colour]
        if colour >= 232:
            return (8 + 10 * (colour - 232),) * 3
        steps = [(colour - 16) // unit % 6 for unit in (36, 6, 1)]
        return tuple(step and 55 + 40 * step for step in steps)

    def colours(self, style):
        front, back = self.rgb(style.get("fg"), FOREGROUND), self.rgb(style.get("bg"), BACKGROUND)
        if style.get("dim"):
            front = mix(front, back, 0.55)
        return (back, front) if style.get("reverse") else (front, back)

    def paint(self, capture, columns, rows):
        size = (columns * WIDTH + 2 * MARGIN, rows * HEIGHT + 2 * MARGIN)
        image = Image.new("RGB", size, self.palette[BACKGROUND])
        for column, row, character, width, style in cells(capture):
            corner = (MARGIN + column * WIDTH, MARGIN + row * HEIGHT)
            image.paste(self.cell(character, width, style), corner)
        return image

    def cell(self, character, width, style):
        front, back = self.colours(style)
        if character in "░▒▓":
            back, character = mix(front, back, ("░▒▓".index(character) + 1) / 4), " "
        image = Image.new("RGB", (width * WIDTH, HEIGHT), back)
        rectangles = shapes(character)
        if rectangles is None:
            font = self.bold if style.get("bold") else self.plain
            ImageDraw.Draw(image).text((0, BASELINE), character, front, font, anchor="ls")
        for rectangle in rectangles or ():
            image.paste(front, rectangle)
        if style.get("underline"):
            image.paste(front, (0, BASELINE + 2, width * WIDTH, BASELINE + 3))
        return image


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("-s", "--size", default="160x50", metavar="COLUMNSxROWS")
    add("-k", "--keys", default="", help="tmux key names; sleep:SECONDS waits; NAME.png saves")
    add("-t", "--theme")
    add("-w", "--wait", type=float, default=6, metavar="SECONDS", help="after the first frame")
    add("-o", "--output", default=str(ROOT / "docs" / "screen.png"))
    add("--light", action="store_true", help="a white terminal; implied by --theme light")
    add("--text", action="store_true", help="also print each saved screen")
    add("--command", help="run this in place of raytop")
    add("arguments", nargs="*", default=["--demo"], help="raytop's, after --; default: --demo")
    return parser.parse_args()


def photograph(options, tmux):
    columns, rows = map(int, options.size.split("x"))
    painter = Painter(options.light or options.theme == "light")
    raytop = [sys.executable, "-m", "raytop", *options.arguments]
    raytop += ["--theme", options.theme] if options.theme else []
    command = options.command or " ".join(map(shlex.quote, raytop))
    # The shell stays, so that a program that ends early leaves its last words in the picture.
    script = f"TERM=screen-256color {command}; echo ended with status $?; read line"
    tmux(
        "new-session",
        "-d",
        "-x",
        str(columns),
        "-y",
        str(rows),
        "-c",
        str(ROOT),
        "sh",
        "-c",
        script,
    )
    give_up = time.monotonic() + 60
    while not tmux("capture-pane", "-p").strip() and time.monotonic() < give_up:
        time.sleep(0.2)
    time.sleep(options.wait)
    for step in [*shlex.split(options.keys), options.output]:
        if step.startswith("sleep:"):
            time.sleep(float(step[len("sleep:") :]))
        elif step.endswith(".png"):
            painter.paint(tmux("capture-pane", "-p", "-e", "-N"), columns, rows).save(
                step, optimize=True
            )
            print(tmux("capture-pane", "-p") + step if options.text else step)
        else:
            tmux("send-keys", "--", step)
            time.sleep(0.4)
    if "ended with status" in tmux("capture-pane", "-p"):
        sys.exit("picture: the program ended early:\n" + tmux("capture-pane", "-p").strip())


def main():
    options = parse_arguments()
    if not options.output.endswith(".png"):
        sys.exit("picture: the output's name must end in .png")
    env = {name: value for name, value in os.environ.items() if name not in ("TMUX", "NO_COLOR")}
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "tmux.conf")
        settings.write_text("set -g status off\nset -s escape-time 0\n")

        def tmux(*arguments):
            command = ["tmux", "-u", "-S", f"{folder}/socket", "-f", str(settings), *arguments]
            return subprocess.check_output(command, env={**env, "LC_ALL": "C.UTF-8"}).decode()

        try:
            photograph(options, tmux)
        finally:
            if Path(folder, "socket").exists():
                tmux("kill-server")


if __name__ == "__main__":
    main()
