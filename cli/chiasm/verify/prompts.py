"""The prompts that `chiasm verify` gives to both Chiasm and transformers."""

from PIL import Image, ImageDraw

Prompt = list[str | Image.Image]  # a user's turn


def draw(width: int, height: int, colour: str) -> Image.Image:
    """A disc and a roof on a gradient, with no symmetry that could hide a swapped axis."""
    image = Image.linear_gradient("L").resize((width, height)).convert("RGB")
    pen = ImageDraw.Draw(image)
    pen.circle((0.3 * width, 0.35 * height), min(width, height) / 4, colour)
    pen.polygon([(0.5 * width, 0.9 * height), (0.7 * width, 0.5 * height), (width, 0.9 * height)], "gold")
    return image


def prompts() -> dict[str, Prompt]:
    return {
        "text": ["What is a lighthouse for?"],
        "one image": [draw(640, 400, "crimson"), "What shapes do you see?"],
        "two images": [draw(130, 450, "teal"), "and", draw(500, 90, "navy"), "How do they differ?"],
    }


def images_in(prompt: Prompt) -> list[Image.Image]:
    return [part for part in prompt if not isinstance(part, str)]
