"""One template, one tool and scripted replies, for the tests of the wire formats."""

from tests.tiny_model import EOS, TAGS

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{{ m.tool_call_id }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.id }}{{ c.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
CALLS = '<tool_call>{"name": "f", "arguments": {"n": 7}}</tool_call>' * 2
LETTER = 67
"""The token for "a"."""
GREEDY = {"temperature": 0}
LETTERS = GREEDY | {"logit_bias": {str(LETTER): 100}}
ENDS_SOON = GREEDY | {"logit_bias": {str(EOS): 100}}


def saying(text):
    """Fields that force this answer. A thought before it is of "a"s, until their penalty tells."""
    bias = {str(LETTER): 100, str(TAGS["</think>"]): 70}
    forced = {"logit_bias": bias, "frequency_penalty": 2}
    return GREEDY | forced | {"structured_outputs": {"choice": [text]}}
