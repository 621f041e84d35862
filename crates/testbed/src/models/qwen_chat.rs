//! Small chat templates with the turns, reasoning and calls of the two Qwen families.

/// Both take one system message, which must come first, and put the tools in it.
macro_rules! template {
    ($reply:literal, $opening:literal) => {
        concat!(
            "{% set system = messages[0].content if messages[0].role == 'system' else '' %}\
             {% if system or tools %}<|im_start|>system\n\
             {% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}\
             {{ system }}<|im_end|>\n{% endif %}\
             {% for turn in messages %}\
             {% if turn.role == 'system' %}\
             {% if not loop.first %}{{ raise_exception('a system message must come first') }}{% endif %}\
             {% elif turn.role == 'tool' %}\
             <|im_start|>user\n<tool_response>\n{{ turn.content }}\n</tool_response><|im_end|>\n\
             {% elif turn.role == 'user' %}<|im_start|>user\n{{ turn.content }}<|im_end|>\n\
             {% else %}<|im_start|>assistant\n",
            $reply,
            "<|im_end|>\n{% endif %}{% endfor %}\
             {% if add_generation_prompt %}<|im_start|>assistant\n",
            $opening,
            "{% endif %}"
        )
    };
}

/// Qwen3.8's kind: the prompt opens reasoning, past reasoning stays, and arguments have tags.
pub(super) const TAGGED: &str = template!(
    "<think>\n{{ turn.reasoning_content | default('') | trim }}\n</think>\n\n{{ turn.content | trim }}\
     {% for call in turn.tool_calls %}\
     {{ '\\n' if not loop.first else '\\n\\n' if turn.content | trim else '' }}\
     <tool_call>\n<function={{ call.function.name }}>\n\
     {% for key, value in call.function.arguments | items %}\
     <parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n\
     {% endfor %}</function>\n</tool_call>{% endfor %}",
    "<think>\n{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
);

/// Qwen3's kind: the model opens reasoning, and calls are JSON.
pub(super) const JSON: &str = template!(
    "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}\
     {{ turn.content }}{% for call in turn.tool_calls %}{{ '\\n' if turn.content or not loop.first else '' }}\
     <tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}",
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
);
