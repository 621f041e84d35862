//! Reads a body's fields, with errors that name them. Null is the same as absent.

use std::ops::RangeInclusive;

use forebay_text::{ChatOptions, Effort};
use serde_json::{Map, Value};

use crate::request::{Failure, Sampling};

/// Alternatives for each token, as at OpenAI.
pub const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_BIASES: usize = 4096;

/// Any value, and where it lies in the body.
#[derive(Clone, Debug)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

/// An object, and where it lies in the body.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    pub map: &'a Map<String, Value>,
    path: String,
}

/// What a field can be read as: `&str`, `String`, `bool`, `Fields`, `Items`, or any `Field`.
pub trait Kind<'a>: Sized {
    fn of(field: Field<'a>) -> Result<Self, Failure>;
}

impl<'a> Kind<'a> for Field<'a> {
    fn of(field: Field<'a>) -> Result<Self, Failure> {
        Ok(field)
    }
}

impl<'a> Kind<'a> for &'a str {
    fn of(field: Field<'a>) -> Result<Self, Failure> {
        field.value.as_str().ok_or_else(|| field.invalid("must be a string"))
    }
}

impl Kind<'_> for String {
    fn of(field: Field) -> Result<Self, Failure> {
        field.read::<&str>().map(String::from)
    }
}

impl Kind<'_> for bool {
    fn of(field: Field) -> Result<Self, Failure> {
        field.value.as_bool().ok_or_else(|| field.invalid("must be true or false"))
    }
}

impl<'a> Kind<'a> for Fields<'a> {
    fn of(field: Field<'a>) -> Result<Self, Failure> {
        let map = field.value.as_object().ok_or_else(|| field.invalid("must be an object"))?;
        Ok(Self { map, path: field.path })
    }
}

/// The fields in an array. The default has none.
#[derive(Default)]
pub struct Items<'a> {
    values: std::iter::Enumerate<std::slice::Iter<'a, Value>>,
    path: String,
}

impl<'a> Kind<'a> for Items<'a> {
    fn of(field: Field<'a>) -> Result<Self, Failure> {
        let values = field.value.as_array().ok_or_else(|| field.invalid("must be an array"))?;
        Ok(Self { values: values.iter().enumerate(), path: field.path })
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = Field<'a>;

    fn next(&mut self) -> Option<Field<'a>> {
        self.values.next().map(|(index, value)| Field { value, path: format!("{}[{index}]", self.path) })
    }
}

impl<'a> Field<'a> {
    pub fn read<T: Kind<'a>>(self) -> Result<T, Failure> {
        T::of(self)
    }

    /// `complaint` follows the field's name, as in "must be a string".
    pub fn invalid(&self, complaint: &str) -> Failure {
        invalid(self.path.clone(), complaint)
    }

    pub fn number(&self, range: RangeInclusive<f32>) -> Result<f32, Failure> {
        let number = self.value.as_f64().map(|number| number as f32).filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.invalid(&format!("must be a number from {} to {}", range.start(), range.end()))
        })
    }

    /// A range that ends with `usize::MAX` has no upper limit.
    pub fn integer(&self, range: RangeInclusive<usize>) -> Result<usize, Failure> {
        let integer = self.whole().and_then(|whole| usize::try_from(whole).ok());
        integer.filter(|integer| range.contains(integer)).ok_or_else(|| match range.into_inner() {
            (least, usize::MAX) => self.invalid(&format!("must be an integer from {least} up")),
            (least, most) => self.invalid(&format!("must be an integer from {least} to {most}")),
        })
    }

    /// JSON does not tell 5 from 5.0.
    fn whole(&self) -> Option<i128> {
        let number = self.value.as_number()?;
        number.as_i128().or_else(|| number.as_f64().filter(|x| x.fract() == 0.0).map(|x| x as i128))
    }
}

impl<'a> Fields<'a> {
    pub fn of_body(body: &'a Value) -> Result<Self, Failure> {
        let refusal = || Failure::Invalid { field: None, message: "the body must be a JSON object".into() };
        Ok(Self { map: body.as_object().ok_or_else(refusal)?, path: String::new() })
    }

    pub fn get(&self, name: &str) -> Option<Field<'a>> {
        let value = self.map.get(name).filter(|value| !value.is_null())?;
        Some(Field { value, path: self.path_of(name) })
    }

    pub fn optional<T: Kind<'a>>(&self, name: &str) -> Result<Option<T>, Failure> {
        self.get(name).map(T::of).transpose()
    }

    pub fn required<T: Kind<'a>>(&self, name: &str) -> Result<T, Failure> {
        self.optional(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    /// False if it is absent.
    pub fn flag(&self, name: &str) -> Result<bool, Failure> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    /// Empty if it is absent.
    pub fn items(&self, name: &str) -> Result<Items<'a>, Failure> {
        Ok(self.optional(name)?.unwrap_or_default())
    }

    pub fn number(&self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, Failure> {
        self.get(name).map(|field| field.number(range)).transpose()
    }

    pub fn integer(&self, name: &str, range: RangeInclusive<usize>) -> Result<Option<usize>, Failure> {
        self.get(name).map(|field| field.integer(range)).transpose()
    }

    /// `complaint` follows the name of this object's field, as in "is required".
    pub fn invalid(&self, name: &str, complaint: &str) -> Failure {
        invalid(self.path_of(name), complaint)
    }

    fn path_of(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }

    /// The sampling settings, which have the same names in every API.
    pub fn sampling(&self) -> Result<Sampling, Failure> {
        // Other servers take -1 for no limit.
        let top_k = self.get("top_k").map(|k| match k.whole() {
            Some(-1) => Ok(0),
            _ => k.integer(0..=usize::MAX),
        });
        let seed = self.get("seed").map(|seed| {
            let whole = seed.whole().filter(|whole| (i64::MIN.into()..=u64::MAX.into()).contains(whole));
            whole.map(|whole| whole as u64).ok_or_else(|| seed.invalid("must be an integer of 64 bits"))
        });
        Ok(Sampling {
            temperature: self.number("temperature", 0.0..=2.0)?,
            top_k: top_k.transpose()?,
            top_p: self.number("top_p", 0.0..=1.0)?,
            min_p: self.number("min_p", 0.0..=1.0)?,
            seed: seed.transpose()?,
            presence_penalty: self.number("presence_penalty", -2.0..=2.0)?,
            frequency_penalty: self.number("frequency_penalty", -2.0..=2.0)?,
            repetition_penalty: self.number("repetition_penalty", 0.01..=100.0)?,
            logit_bias: self.logit_bias()?,
        })
    }

    fn logit_bias(&self) -> Result<Vec<(u32, f32)>, Failure> {
        let Some(biases) = self.optional::<Fields>("logit_bias")? else { return Ok(Vec::new()) };
        if biases.map.len() > MAX_BIASES {
            return Err(self.invalid("logit_bias", &format!("may have at most {MAX_BIASES} entries")));
        }
        let entry = |(key, value): (&String, &Value)| {
            let id =
                key.parse().map_err(|_| self.invalid("logit_bias", "must have token ids as its keys"))?;
            Ok((id, Field { value, path: biases.path_of(&format!("{id}")) }.number(-100.0..=100.0)?))
        };
        biases.map.iter().map(entry).collect()
    }

    /// Stop strings, from one string or an array. Empty ones could match nothing, and are left out.
    pub fn stop(&self, name: &str) -> Result<Vec<String>, Failure> {
        let Some(field) = self.get(name) else { return Ok(Vec::new()) };
        let mut stops: Vec<String> = match field.value {
            Value::String(stop) => vec![stop.clone()],
            Value::Array(_) => field.read::<Items>()?.map(Field::read).collect::<Result<_, _>>()?,
            _ => return Err(field.invalid("must be a string or an array of strings")),
        };
        stops.retain(|stop| !stop.is_empty());
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let complaint = format!("may have at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
            return Err(self.invalid(name, &complaint));
        }
        Ok(stops)
    }

    /// Applies an effort under any of the names that the APIs have for one. `none` turns reasoning off.
    pub fn effort(&self, name: &str, options: &mut ChatOptions) -> Result<(), Failure> {
        options.effort = Some(match self.optional(name)? {
            None => return Ok(()),
            Some("none") => {
                (options.thinking, options.effort) = (Some(false), None);
                return Ok(());
            }
            Some("minimal" | "low") => Effort::Low,
            Some("medium") => Effort::Medium,
            Some("high") => Effort::High,
            Some("xhigh" | "max") => Effort::Max,
            _ => return Err(self.invalid(name, "must be none, minimal, low, medium, high, xhigh or max")),
        });
        Ok(())
    }

    /// Applies `chat_template_kwargs`. The switches that templates share also reach the built-in formats.
    pub fn template_kwargs(&self, options: &mut ChatOptions) -> Result<(), Failure> {
        let Some(kwargs) = self.optional::<Fields>("chat_template_kwargs")? else { return Ok(()) };
        kwargs.effort("reasoning_effort", options)?;
        let thinking = kwargs.optional("enable_thinking")?.or(kwargs.optional("thinking")?);
        options.thinking = thinking.or(options.thinking);
        options.template_kwargs = kwargs.map.clone();
        options.template_kwargs.shift_remove("reasoning_effort");
        Ok(())
    }
}

fn invalid(path: String, complaint: &str) -> Failure {
    Failure::Invalid { message: format!("`{path}` {complaint}"), field: Some(path) }
}
