"""Pictures with 7-bit samples, which are valid text, each after a line that describes it."""

from random import Random

PNG = 0  # in place of a JPEG quality


def _picture(r: Random, width: int, height: int, channels: int, quality: int, grain: int) -> str:
    """Overlapping shaded rectangles, with noise of up to `grain` levels."""
    rows = [[64.0] * (width * channels) for _ in range(height)]
    for _ in range(r.randint(10, 40)):
        left, right = sorted(r.sample(range(width + 1), 2))
        top, bottom = sorted(r.sample(range(height + 1), 2))
        colour = [r.randrange(128) for _ in range(channels)]
        across, down = (r.choice((0, r.uniform(-0.5, 0.5))) for _ in range(2))
        for y in range(top, bottom):
            rows[y][left * channels : right * channels] = [
                level + across * x + down * (y - top)
                for x in range(right - left)
                for level in colour
            ]
    samples = (int(level + grain * r.random()) % 128 for row in rows for level in row)
    return f"{width} {height} {channels} {quality}\n" + bytes(samples).decode()


def catalogue() -> str:
    """Photographs of goods, and a few icons and drawings."""
    r = Random("catalogue")
    photographs = [_picture(r, 200, 150, 3, r.choice((75, 85, 95)), 10) for _ in range(8)]
    drawings = [_picture(r, 96, 96, r.choice((1, 3, 4)), PNG, r.choice((0, 3))) for _ in range(6)]
    return "".join(photographs + drawings)


def slides() -> str:
    """Diagrams and screenshots, with some photographs."""
    r = Random("slides")
    diagrams = [_picture(r, 160, 90, r.choice((3, 4)), PNG, r.choice((0, 0, 2))) for _ in range(7)]
    photographs = [_picture(r, 180, 240, 3, r.choice((60, 80, 92)), 16) for _ in range(5)]
    return "".join(diagrams + photographs)
