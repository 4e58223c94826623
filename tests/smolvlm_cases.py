"""What SmolVLM's real weights are asked."""

from tests.pictures import shape

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNSPLIT: dict = {"do_image_splitting": False}
"""One tile an image. By default, these would be 9 each."""

_TURN = "<|im_start|>User:{}<end_of_utterance>\nAssistant:"
CASES = {
    "one": (_TURN.format("<image>What is this?"), [shape("ellipse", "red", (600, 280))]),
    "two": (
        _TURN.format("<image>And then<image>What colours are the two shapes?"),
        [shape("ellipse", "red", (600, 280)), shape("rectangle", "blue", (100, 300))],
    ),
}
