"""Small chat templates, one for each way in which published ones write reasoning and calls."""

_LAST_USER = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
)
_TOOLS = "{% if tools %}<|sys|>{{ tools | tojson }}<|end|>{% endif %}"
_THINKS = "m.reasoning_content and loop.index > ns.last"


def _template(assistant, prompt="<|bot|>", tool="<|tool|>{{ m.content }}<|end|>", before=""):
    return (
        f"{before}{_LAST_USER}{_TOOLS}{{% for m in messages %}}"
        "{% if m.role == 'system' %}<|sys|>{{ m.content }}<|end|>"
        "{% elif m.role == 'user' %}<|user|>{{ m.content }}<|end|>"
        f"{{% elif m.role == 'tool' %}}{tool}{{% elif m.role == 'assistant' %}}{assistant}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


def _calls(each, between=""):
    return (
        f"{{% for c in m.tool_calls %}}{each}{{% if not loop.last %}}{{{{ '{between}' }}}}{{% endif %}}{{% endfor %}}"
    )


def _pairs(each, between="", order="items"):
    loop = f"{{% for k, v in c.function.arguments | {order} %}}"
    return f"{loop}{each}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"


_THOUGHT = f"{{% if {_THINKS} %}}<think>\n{{{{ m.reasoning_content }}}}\n</think>\n\n{{% endif %}}"
_QUOTED = """{%- macro value(v) -%}
{%- if v is string -%}<|q|>{{ v }}<|q|>
{%- elif v is mapping -%}{{ '{' }}
{%- for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' * (not loop.last) }}{% endfor %}}
{%- elif v is sequence -%}[{% for w in v %}{{ value(w) }}{{ ',' * (not loop.last) }}{% endfor %}]
{%- elif v is none -%}None{%- else -%}{{ v | tojson }}{%- endif -%}{%- endmacro -%}"""
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time.') }}{% endif %}"

TEMPLATES = {
    "json in tags": _template(
        f"<|bot|>{_THOUGHT}{{{{ m.content }}}}"
        + _calls("<tool_call>\n{{ c.function | tojson }}\n</tool_call>", r"\n")
        + "<|end|>",
        prompt="<|bot|>{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        tool="<|user|><tool_response>{{ m.content }}</tool_response><|end|>",
    ),
    "xml": _template(
        f"<|bot|>{_THOUGHT}{{{{ m.content }}}}"
        + _calls(
            "<tool_call>\n<call={{ c.function.name }}>\n"
            + _pairs("<arg={{ k }}>\n{{ v if v is string or v is boolean else v | tojson }}\n</arg>\n")
            + "</call>\n</tool_call>",
            r"\n",
        )
        + "<|end|>",
        prompt="<|bot|><think>\n",
    ),
    "headers": _template(
        f"{{% if {_THINKS} %}}<|from|>bot<|on|>mind<|says|>{{{{ m.reasoning_content }}}}<|end|>{{% endif %}}<|from|>bot"
        "{% if m.tool_calls %}{% set c = m.tool_calls[0] %} to=tools.{{ c.function.name }}<|on|>aside json<|says|>"
        "{{ c.function.arguments | tojson }}<|wait|>{% else %}<|on|>final<|says|>{{ m.content }}"
        "{{ '<|done|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}",
        prompt="<|from|>bot",
        tool="<|from|>tools.{{ m.name }}<|says|>{{ m.content | tojson }}<|end|>",
    ),
    "bare json": _template(
        f"<|bot|>{{% if m.tool_calls %}}{_ONE_CALL}"
        + _calls('{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}')
        + "{% else %}{{ m.content }}{% endif %}<|end|>"
    ),
    "quoted": _template(
        "{% if messages[loop.index0 - 1].role != 'tool' %}<|bot|>{% endif %}"
        f"{{% if {_THINKS} %}}<|mind>notes\n{{{{ m.reasoning_content }}}}\n<mind|>{{% endif %}}"
        + _calls("<|tool_call>call:{{ c.function.name }}{{ value(c.function.arguments) }}<tool_call|>")
        + "{{ m.content }}{{ '<|result>' if m.tool_calls else '<|end|>' }}",
        prompt="{% if messages[-1].role != 'tool' %}<|bot|>{% endif %}",
        tool="{% if messages[loop.index0 - 1].role == 'tool' %}<|result>{% endif %}"
        "{{ m.name }}:{{ m.content }}<result|>",
        before=_QUOTED,
    ),
    "python": _template(
        "<|bot|>{{ m.content }}{% if m.tool_calls %}<|calls|>["
        + _calls(
            "{{ c.function.name }}("
            + _pairs("{{ k }}={{ ([v] | string)[1:-1] if v is not string else v | tojson }}", ", ")
            + ")",
            ", ",
        )
        + "]<|/calls|>{% endif %}<|end|>"
    ),
    "listed with ids": _template(
        "{% if m.tool_calls %}[CALLS]["
        + _calls(
            '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}, "id": "{{ c.id }}"}',
            ", ",
        )
        + "]{% else %}{{ m.content }}{% endif %}{{ eos_token }}",
        prompt="",
        tool="[RESULT]{{ m.tool_call_id }}: {{ m.content }}[/RESULT]",
    ),
}
