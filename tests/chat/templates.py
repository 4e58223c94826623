"""A small chat template for each reply format. scripts/check_chat_templates.py tries real ones."""


def template(reply, opening="", heading=""):
    """`reply` writes the assistant's message `m`, and `calls` are its calls' functions."""
    return (
        heading + "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}"
        "{% set calls = m.tool_calls | default([]) | map(attribute='function') | list %}"
        "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant" + opening + "{% endif %}"
    )


def each_call(text, between=""):
    separator = "{{ '" + between + "' if not loop.last }}"
    return "{% for c in calls %}" + text + separator + "{% endfor %}"


def each_argument(text, between=""):
    separator = "{{ '" + between + "' if not loop.last }}"
    return "{% for k, v in c.arguments.items() %}" + text + separator + "{% endfor %}"


THOUGHT = "<think>{{ m.reasoning }}</think>{{ m.content }}"
RAW = "{{ v if v is string or v is boolean else v | tojson }}"
KEYWORDS = each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ")
PYTHON = "[" + each_call("{{ c.name }}(" + KEYWORDS + ")", ", ") + "]"
GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    ("hermes", "qwen3"): template(
        THOUGHT + each_call("<tool_call>\n{{ c | tojson }}\n</tool_call>", "\\n")
    ),
    ("llama3_json", None): template(
        "{{ m.content }}"
        + each_call('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}', "; "),
        heading="ipython",
    ),
    ("qwen3_coder", "qwen3"): template(
        THOUGHT
        + each_call(
            "<tool_call>\n<function={{ c.name }}>\n"
            + each_argument("<parameter={{ k }}>\n" + RAW + "\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        opening="<think>",
    ),
    ("glm45", "qwen3"): template(
        THOUGHT
        + each_call(
            "<tool_call>{{ c.name }}\n"
            + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + RAW + "</arg_value>\n")
            + "</tool_call>"
        )
    ),
    ("minimax_m2", "qwen3"): template(
        THOUGHT
        + "{% if calls %}<minimax:tool_call>\n"
        + each_call(
            '<invoke name="{{ c.name }}">\n'
            + each_argument('<parameter name="{{ k }}">' + RAW + "</parameter>\n")
            + "</invoke>\n"
        )
        + "</minimax:tool_call>{% endif %}",
        opening="<think>",
    ),
    ("mistral", "mistral"): template(
        "[THINK]{{ m.reasoning }}[/THINK]{{ m.content }}"
        + each_call("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}")
    ),
    ("gemma4", "gemma4"): template(
        "<|channel>thought\n{{ m.reasoning }}<channel|>{{ m.content }}"
        + each_call("<|tool_call>call:{{ c.name }}{{ value(c.arguments) }}<tool_call|>"),
        heading=GEMMA_VALUE,
    ),
    ("lfm2", "qwen3"): template(
        THOUGHT + "{% if calls %}<|tool_call_start|>" + PYTHON + "<|tool_call_end|>{% endif %}"
    ),
    ("pythonic", None): template(
        "{{ m.content }}{% if calls %}" + PYTHON + "{% endif %}", heading="[func_name1(a=1)]"
    ),
    ("openai", "openai_gptoss"): template(
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
        "{% if calls %}<|channel|>commentary to=functions.{{ calls[0].name }} <|constrain|>json"
        "<|message|>{{ calls[0].arguments | tojson }}"
        "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
    ).replace("<|im_start|>", "<|start|>"),
}
BY_NAME = {names[0]: source for names, source in TEMPLATES.items()}
OLDER_MISTRAL = template(
    "{{ m.content }}{% if calls %}[TOOL_CALLS] ["
    + each_call("""{{ (c | tojson)[:-1] }}, "id": "abcdefghi"}""", ", ")
    + "]{% endif %}"
)
