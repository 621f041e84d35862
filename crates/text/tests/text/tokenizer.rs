use forebay_text::{Error, ReasoningTokens, SamplingDefaults, Tokenizer};
use serde_json::{Value, json};

use crate::model::*;

fn toy_with(pointer: &str, value: Value) -> Value {
    let mut tokenizer = toy_tokenizer();
    *tokenizer.pointer_mut(pointer).unwrap() = value;
    tokenizer
}

#[test]
fn both_kinds_of_checkpoint_encode_like_the_reference() {
    for model in [Model::folder(json!({})), Model::gguf(json!({}))] {
        let tokenizer = model.tokenizer();
        assert_encodes_like(&tokenizer, &toy_tokenizer());
        assert_eq!(tokenizer.encode("<s>the theé").unwrap()[..3], [BOS, 257, 258]);
        assert_eq!(tokenizer.reasoning_tokens(), Some(ReasoningTokens { start: THINK, end: END_THINK }));
    }
}

#[test]
fn granite_keeps_its_own_split_under_refacts_name() {
    let digits = |architecture: &str| {
        let model =
            Model::gguf(json!({"general.architecture": architecture, "tokenizer.ggml.pre": "refact"}));
        model.tokenizer().encode("12").unwrap().len()
    };
    assert_eq!((digits("granitemoe"), digits("refact")), (1, 2));
}

#[test]
fn every_byte_has_its_token() {
    let tokenizer = Model::folder(json!({})).tokenizer();
    let mut bytes: Vec<u8> = (0..256).flat_map(|id| tokenizer.bytes(id)).copied().collect();
    bytes.sort_unstable();
    assert!(bytes.into_iter().eq(0..=255));
}

#[test]
fn added_tokens_may_absorb_spaces() {
    let mut file = toy_with("/added_tokens/1/lstrip", true.into());
    file["added_tokens"][2]["rstrip"] = true.into();
    let tokenizer = Model::folder(json!({"tokenizer.json": file})).tokenizer();
    assert_eq!(tokenizer.encode("the \n<|end|><｜User｜>  the").unwrap(), [257, END, USER, 257]);
}

#[test]
fn saved_truncation_padding_and_a_bom_change_nothing() {
    let mut file = toy_tokenizer();
    file["truncation"] =
        json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    file["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 0, "pad_token": "!"});
    let tokenizer = Model::folder(json!({"tokenizer.json": format!("\u{feff}{file}\r\n")})).tokenizer();
    assert_eq!(tokenizer.encode("the the the").unwrap(), [257, 258, 258]);
}

#[test]
fn one_bos_is_added_where_the_model_asks() {
    let mut processed = toy_tokenizer();
    processed["post_processor"] = json!({"type": "Sequence", "processors": [{"type": "ByteLevel"}, {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {"<s>": {"ids": [BOS]}},
    }]});
    let config = |add| json!({"add_bos_token": add, "bos_token": {"content": "<s>"}});
    for (model, adds) in [
        (Model::folder(json!({"tokenizer_config.json": config(true)})), true),
        (Model::folder(json!({"tokenizer_config.json": config(false)})), false),
        (Model::folder(json!({"tokenizer.json": processed})), true),
        (
            Model::gguf(json!({"tokenizer.ggml.bos_token_id": BOS, "tokenizer.ggml.add_bos_token": true})),
            true,
        ),
        (Model::gguf(json!({"tokenizer.ggml.bos_token_id": BOS})), false),
    ] {
        let tokenizer = model.tokenizer();
        assert_eq!(tokenizer.encode("the").unwrap(), [BOS, 257][usize::from(!adds)..]);
        assert_eq!(tokenizer.encode("<s>the").unwrap(), [BOS, 257]);
    }
}

#[test]
fn padding_of_the_embedding_has_no_text() {
    let mut keys = gguf_keys(&toy_tokenizer(), "gpt-2");
    keys["tokenizer.ggml.tokens"].as_array_mut().unwrap().extend([
        json!("[PAD266]"),
        json!("[PAD267]"),
        json!("zz"),
    ]);
    keys["tokenizer.ggml.token_type"].as_array_mut().unwrap().extend([json!(5), json!(4), json!(1)]);
    let tokenizer = Model::gguf(keys).tokenizer();
    assert_eq!(tokenizer.decode(&[257, 266, 267, 268, 269, u32::MAX]), "thezz");
    assert_eq!(tokenizer.encode("[PAD267]").unwrap().len(), 8);
}

#[test]
fn stop_ids_come_from_every_source() {
    let folder = Model::folder(json!({
        "tokenizer.json": toy_with("/added_tokens/2/content", "<|endoftext|>".into()),
        "config.json": {"model_type": "toy", "eos_token_id": 5, "text_config": {"eos_token_id": [4, 5]}},
        "generation_config.json": {"eos_token_id": [7, 6]},
        "tokenizer_config.json": {"eos_token": "<|end|>"},
    }));
    assert_eq!(folder.tokenizer().stop_ids(), [4, 5, 6, 7, END, USER]);
    let gguf = Model::gguf(json!({"tokenizer.ggml.eos_token_id": END, "tokenizer.ggml.eot_token_id": 3}));
    assert_eq!(gguf.tokenizer().stop_ids(), [3, END]);
}

#[test]
fn sampling_defaults_are_the_publishers() {
    let load = |model: Model| SamplingDefaults::load(&model.checkpoint).unwrap();
    let folder = |config| load(Model::folder(json!({"generation_config.json": config})));
    let expected =
        SamplingDefaults { temperature: Some(0.6), top_k: Some(20), top_p: Some(0.95), min_p: None };
    assert_eq!(folder(json!({"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 7})), expected);
    let keys =
        json!({"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95});
    assert_eq!(load(Model::gguf(keys)), expected);
    assert_eq!(folder(json!({"temperature": 0.6, "do_sample": false})).temperature, Some(0.0));
    assert_eq!(folder(Value::Null), SamplingDefaults::default());
}

#[test]
fn bad_tokenizers_are_refused_with_the_cause() {
    let file = |file| Model::folder(json!({"tokenizer.json": file}));
    let mut precompiled = toy_tokenizer();
    precompiled["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": "!"});
    for (model, cause) in [
        (file(Value::Null), "has no tokenizer.json"),
        (file(r#"{"model": {"#.into()), "tokenizer.json"),
        (file(json!({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}})), "a Unigram model"),
        (file(precompiled), "SentencePiece"),
        (file(toy_with("/pre_tokenizer", json!({"type": "Whitespace"}))), "byte-level"),
        (file(toy_with("/model/merges/0", json!(["Ġthe", "Ġthe"]))), "a merge needs \"ĠtheĠthe\""),
        (file(toy_with("/model/vocab/a", u32::MAX.into())), "token id 4294967295"),
        (file(toy_with("/model/vocab/a", 0.into())), "two tokens have the id 0"),
        (Model::folder(json!({"generation_config.json": {"eos_token_id": "x"}})), "eos_token_id \"x\""),
        (Model::gguf(json!({"tokenizer.ggml.pre": "tekken"})), "tokenizer.ggml.pre = \"tekken\""),
        (Model::gguf(json!({"tokenizer.ggml.pre": null})), "no tokenizer.ggml.pre"),
        (Model::gguf(json!({"tokenizer.ggml.model": "llama"})), "\"llama\""),
        (Model::gguf(json!({"tokenizer.ggml.merges": ["th"]})), "tokenizer.ggml.merges"),
        (Model::gguf(json!({"tokenizer.ggml.token_type": [1]})), "but 1 token types"),
        (
            Model::gguf(json!({"tokenizer.ggml.add_bos_token": true, "tokenizer.ggml.bos_token_id": 999})),
            "999",
        ),
    ] {
        let message = Tokenizer::load(&model.checkpoint).err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn text_that_cannot_be_encoded_is_refused_and_not_dropped() {
    let mut file = toy_tokenizer();
    file["model"]["vocab"].as_object_mut().unwrap().remove("©");
    let tokenizer = Model::folder(json!({"tokenizer.json": file})).tokenizer();
    assert!(matches!(tokenizer.encode("café"), Err(Error::Unspellable('é'))));
    assert!(matches!(tokenizer.encode(&" ".repeat(1 << 20)), Err(Error::Unbroken(_))));
}
