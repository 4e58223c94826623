"""Pictures that the tests draw for themselves."""

from PIL import Image, ImageDraw


def shape(kind: str, colour: str, size: tuple[int, int] = (320, 240)) -> Image.Image:
    """An `ellipse` or a `rectangle`, on white."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    box = width // 4, height // 5, 3 * width // 4, 4 * height // 5
    getattr(ImageDraw.Draw(image), kind)(box, fill=colour)
    return image
