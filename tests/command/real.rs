//! Real weights: Granite, from the Hugging Face cache and as llama.cpp quantises it.

use std::path::Path;

use forebay_checkpoint::Checkpoint;
use forebay_text::Tokenizer;

use crate::{Place, fetched, finish};

pub const GRANITE: &str = "ibm-granite/granite-3.1-1b-a400m-instruct";

/// From transformers 5.27.1 in f32, with `do_sample=False` and `max_new_tokens=40`.
const REPLIES: [(&str, &str); 3] = [
    (
        "Why is the sea salty?",
        "The sea is salty due to the presence of dissolved minerals and salt, primarily sodium chloride \
         (NaCl), in seawater. This process is known as evaporation\n",
    ),
    (
        "Write a Python function that reverses a string.",
        "Here is a simple Python function that reverses a string:\n\n```python\n\
         def reverse_string(input_string):\n    return input_string[::-1]\n```\n\n",
    ),
    (
        "Übersetze ins Englische: Der Fluss führt im März 120 m³ Wasser.",
        "The river flows at 120 m³ per month in March.\n",
    ),
];

#[test]
#[ignore = "needs fetched files"]
fn fetched_granite_gives_the_greedy_replies_of_transformers() {
    let place = Place::with(GRANITE.as_ref());
    for (question, reply) in REPLIES {
        let mut command = place.command("run --precision exact --temperature 0 --max-tokens 40");
        command.args(["--system", "You are a helpful assistant.", question]);
        assert_eq!(finish(&mut command, true).stdout, reply);
    }
}

/// The mean of `-ln p` for each token after the first.
fn loss(model: &Path, ids: &[u32], precision: &str) -> f64 {
    let logits = Place::with(model).logits(ids, &format!("--precision {precision}"));
    let losses = logits.chunks(logits.len() / ids.len()).zip(&ids[1..]).map(|(row, &next)| {
        row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(row[next as usize])
    });
    losses.sum::<f64>() / (ids.len() - 1) as f64
}

#[test]
#[ignore = "needs fetched files"]
fn fetched_granite_loses_under_a_percent_in_fast() {
    let quantised = fetched("granite-q4km.gguf");
    let tokenizer = Tokenizer::load(&Checkpoint::open(&quantised).unwrap()).unwrap();
    let ids = tokenizer.encode(include_str!("../../src/verify/page.txt")).unwrap();
    for model in [GRANITE.as_ref(), &*quantised] {
        let [exact, fast] = ["exact", "fast"].map(|precision| loss(model, &ids, precision));
        println!("{}: {} tokens, loss {exact:.4} in exact and {fast:.4} in fast", model.display(), ids.len());
        assert!((2.0..3.5).contains(&exact) && (fast / exact - 1.0).abs() < 0.01);
    }
}
