//! Checkpoints in the published layouts.

use forebay_checkpoint::{Checkpoint, read_json};
use forebay_format::{Format, Scale};
use forebay_program::{Input, Program};
use forebay_testbed::shared;
use serde_json::{Value, json};

fn build(case: &str) -> Program {
    forebay_models::build(&Checkpoint::open(&shared(&format!("oracle/{case}"))).unwrap()).unwrap()
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_cases_build() {
    // Vocabulary, layers, logs, windows and cells.
    for (case, architecture, counts) in [
        ("granitemoe", "granitemoe", [323, 3, 6, 0, 0]),
        ("deepseek_v4", "deepseek_v4", [288, 5, 5, 15, 0]),
        ("deepseek_v4_native", "deepseek_v4", [288, 3, 3, 9, 0]),
        ("qwen4_exp", "qwen4_exp", [320, 4, 3, 11, 3]),
    ] {
        let p = build(case);
        assert_eq!(p.architecture, architecture);
        assert_eq!([p.vocab, p.layers.len(), p.logs.len(), p.windows.len(), p.cells.len()], counts, "{case}");
        assert_eq!(p.banks.len(), p.layers.len());
        assert!(p.banks.iter().all(|bank| (bank.experts.len(), bank.used) == (8, 3)));
    }
    let native = build("deepseek_v4_native");
    assert_eq!(native.banks[0].experts[0].down.format, Format::Fp4);
    assert!(native.weights.iter().any(|weight| weight.format == Format::Fp8(Scale::E8m0)));
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_ngram_shards_are_in_numeric_order() {
    let program = build("qwen4_exp");
    let Some((_, Input::Ngrams(table, hash))) = program.inputs.get(1) else { panic!("no n-grams") };
    assert_eq!((table.0.len(), hash.boundary), (16, 304));
    assert!(table.0.iter().enumerate().all(|(id, part)| part.name.ends_with(&format!("shard_{id}.weight"))));
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_qwen_settings_are_checked() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(shared("oracle/qwen4_exp/model.safetensors"), folder.path().join("model.safetensors"))
        .unwrap();
    let original = read_json(&shared("oracle/qwen4_exp/config.json")).unwrap();
    let error = |key: &str, value: Value| {
        let mut config = original.clone();
        config["text_config"][key] = value;
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        forebay_models::build(&Checkpoint::open(folder.path()).unwrap()).map(drop).expect_err(key).to_string()
    };
    let sizes = "hc_count hc_lowrank head_dim heads_per_ngram hidden_size indexer_compress_ratio \
        indexer_head_dim indexer_kv_heads indexer_n_heads linear_conv_kernel_dim linear_key_head_dim \
        linear_num_key_heads linear_num_value_heads linear_value_head_dim moe_intermediate_size ngram_size \
        num_attention_heads num_experts num_hidden_layers num_key_value_heads ple_conv_kernel_size \
        ple_embed_dim shared_expert_intermediate_size split_ngram_parts vocab_size";
    for key in sizes.split(' ') {
        for value in [json!(0), json!(-1), json!(u64::MAX), json!(2.5)] {
            assert!(error(key, value).contains(&format!("`text_config.{key}`")), "{key}");
        }
        let right = original["text_config"][key].as_u64().unwrap();
        for wrong in [right - 1, right + 1, 1 << 20] {
            error(key, json!(wrong));
        }
    }
    for (key, value) in [
        ("output_gate_type", json!("tanh")),
        ("layer_types", json!(["linear_attention"])),
        ("ple_layer_ids", json!([])),
        ("ple_layer_ids", json!([0])),
        ("indexer_budget", json!(33)),
        ("eos_token_id", json!([320])),
    ] {
        assert!(error(key, value).contains(&format!("`text_config.{key}")), "{key}");
    }
}
