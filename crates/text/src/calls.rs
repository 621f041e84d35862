//! How each family of models writes its tool calls.

/// A model's way of writing tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// DSML, in a `tool_calls` block.
    DeepSeekV4,
    /// DSML, in a `function_calls` block.
    DeepSeekV32,
    /// A name and JSON between marker tokens.
    DeepSeekV31,
    /// A name and fenced JSON between marker tokens. R1 writes the same.
    DeepSeekV3,
    /// `<function=` and `<parameter=` tags, as Qwen3.8 writes them.
    QwenXml,
    /// A JSON object in `<tool_call>` tags, as Qwen3 writes it.
    Hermes,
    /// A JSON list.
    Granite,
}

/// The literal text of a format, as a replayed turn spells it.
///
/// A reply's calls are `open`, then each call, with `between` between two, then `close`. A call is
/// `before_name`, its name, `after_name`, its arguments and `after_arguments`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the type's comment describes the fields")]
pub struct CallTags {
    /// The parts of these tags that are single tokens, in a vocabulary that has them.
    pub markers: &'static [&'static str],
    /// Comes before `open` if the reply has text.
    pub gap: &'static str,
    /// Comes before `open` if it has none.
    pub bare_gap: &'static str,
    pub open: &'static str,
    pub before_name: &'static str,
    pub after_name: &'static str,
    /// `None` if the arguments are one JSON object, with Python's spacing.
    pub parameters: Option<ParameterTags>,
    pub after_arguments: &'static str,
    pub between: &'static str,
    pub close: &'static str,
}

/// An argument is `before_key`, its key, `before_string` and unescaped text or `before_json` and JSON,
/// and `after_value`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the type's comment describes the fields")]
pub struct ParameterTags {
    pub before_key: &'static str,
    pub before_string: &'static str,
    pub before_json: &'static str,
    pub after_value: &'static str,
    /// Stands for the arguments of a call that has none.
    pub none: &'static str,
}

const DEEPSEEK_V4: CallTags = CallTags {
    markers: &["｜DSML｜"],
    gap: "\n\n",
    bare_gap: "\n\n",
    open: "<｜DSML｜tool_calls>\n",
    before_name: "<｜DSML｜invoke name=\"",
    after_name: "\">\n",
    parameters: Some(ParameterTags {
        before_key: "<｜DSML｜parameter name=\"",
        before_string: "\" string=\"true\">",
        before_json: "\" string=\"false\">",
        after_value: "</｜DSML｜parameter>\n",
        none: "\n",
    }),
    after_arguments: "</｜DSML｜invoke>",
    between: "\n",
    close: "\n</｜DSML｜tool_calls>",
};

const DEEPSEEK_V32: CallTags =
    CallTags { open: "<｜DSML｜function_calls>\n", close: "\n</｜DSML｜function_calls>", ..DEEPSEEK_V4 };

const DEEPSEEK_V31: CallTags = CallTags {
    markers: &[
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ],
    gap: "",
    bare_gap: "",
    open: "<｜tool▁calls▁begin｜>",
    before_name: "<｜tool▁call▁begin｜>",
    after_name: "<｜tool▁sep｜>",
    parameters: None,
    after_arguments: "<｜tool▁call▁end｜>",
    between: "",
    close: "<｜tool▁calls▁end｜>",
};

const DEEPSEEK_V3: CallTags = CallTags {
    before_name: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name: "\n```json\n",
    after_arguments: "\n```<｜tool▁call▁end｜>",
    between: "\n",
    ..DEEPSEEK_V31
};

const HERMES: CallTags = CallTags {
    markers: &["<tool_call>", "</tool_call>"],
    gap: "\n",
    bare_gap: "",
    open: "",
    before_name: "<tool_call>\n{\"name\": \"",
    after_name: "\", \"arguments\": ",
    parameters: None,
    after_arguments: "}\n</tool_call>",
    between: "\n",
    close: "",
};

const QWEN_XML: CallTags = CallTags {
    gap: "\n\n",
    before_name: "<tool_call>\n<function=",
    after_name: ">\n",
    parameters: Some(ParameterTags {
        before_key: "<parameter=",
        before_string: ">\n",
        before_json: ">\n",
        after_value: "\n</parameter>\n",
        none: "",
    }),
    after_arguments: "</function>\n</tool_call>",
    ..HERMES
};

/// Granite 3.1's template asks for the token `<|tool_call|>`, but the model spells `<tool_call>` with
/// ordinary tokens, and may end its reply if it is made to write the other. The parser takes either.
const GRANITE: CallTags = CallTags {
    markers: &["<|tool_call|>", "<tool_call>"],
    gap: "",
    open: "<tool_call>[",
    before_name: "{\"name\": \"",
    after_arguments: "}",
    between: ", ",
    close: "]",
    ..HERMES
};

impl CallFormat {
    /// The format's literal text.
    pub fn tags(self) -> &'static CallTags {
        match self {
            Self::DeepSeekV4 => &DEEPSEEK_V4,
            Self::DeepSeekV32 => &DEEPSEEK_V32,
            Self::DeepSeekV31 => &DEEPSEEK_V31,
            Self::DeepSeekV3 => &DEEPSEEK_V3,
            Self::QwenXml => &QWEN_XML,
            Self::Hermes => &HERMES,
            Self::Granite => &GRANITE,
        }
    }

    /// For a template that knows nothing of calls. Most models can follow an example of Qwen3's.
    pub(crate) fn of_architecture(name: &str) -> Self {
        match name {
            "deepseek_v32" | "deepseek32" => Self::DeepSeekV32,
            "deepseek_v3" => Self::DeepSeekV3,
            "granitemoe" => Self::Granite,
            _ => Self::Hermes,
        }
    }

    /// The format whose tags a template holds.
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let signs: [(&[&str], Self); 7] = [
            (&["｜DSML｜", "function_calls"], Self::DeepSeekV32),
            (&["｜DSML｜"], Self::DeepSeekV4),
            (&["<｜tool▁calls▁begin｜>", "```json"], Self::DeepSeekV3),
            (&["<｜tool▁calls▁begin｜>"], Self::DeepSeekV31),
            (&["<tool_call>", "<function="], Self::QwenXml),
            (&["</tool_call>"], Self::Hermes),
            (&["<|tool_call|>"], Self::Granite),
        ];
        signs.iter().find(|(signs, _)| signs.iter().all(|sign| source.contains(sign))).map(|found| found.1)
    }
}
