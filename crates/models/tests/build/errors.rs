//! Bad settings and tensors are named.

use serde_json::json;

use crate::hollow::{granite, granite_gguf, v4};

#[test]
fn an_unknown_architecture_is_named_with_the_known_ones() {
    let known = "granitemoe, deepseek_v2, deepseek_v3, deepseek_v32, deepseek_v4, qwen3_moe, qwen4_exp";
    granite().set("model_type", json!("deepseek_v41")).refused(&["\"deepseek_v41\"", "`model_type`", known]);
    granite_gguf()
        .set("general.architecture", json!("llama"))
        .refused(&["\"llama\"", "granitemoe, deepseek2, deepseek32, deepseek4, qwen3moe, qwen4exp"]);
    granite().set("model_type", json!("qwen4_exp")).refused(&["lacks `text_config.vocab_size`"]);
}

#[test]
fn every_number_is_range_checked() {
    for model in [granite(), v4([4; 3])] {
        for (key, _) in model.config.as_object().unwrap().iter().filter(|(_, value)| value.is_number()) {
            let zero_means_none = ["num_hash_layers", "swiglu_limit"].contains(&key.as_str());
            let values = [json!(0), json!(-1), json!(1e300), json!("8"), json!(true), json!({})];
            for value in values.into_iter().skip(zero_means_none.into()) {
                model
                    .clone()
                    .set(key, value.clone())
                    .refused(&[&format!("`{key}`"), &format!("is {value},")]);
            }
        }
    }
    granite().set("hidden_size", json!(u64::MAX)).refused(&["`hidden_size`", "1 to 1048576"]);
    granite().set("hidden_size", json!(null)).refused(&["lacks `hidden_size`"]);
    granite().set("num_experts_per_tok", json!(5)).refused(&["`num_experts_per_tok`", "1 to 4"]);
    granite_gguf().set("block_count", json!(0)).refused(&["`granitemoe.block_count`"]);
    granite_gguf().set("rope.freq_base", json!(1e300)).refused(&["`granitemoe.rope.freq_base`", "inf"]);
}

#[test]
fn settings_that_would_change_the_model_are_refused() {
    for (key, value) in [
        ("attention_bias", json!(true)),
        ("hidden_act", json!("gelu")),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_scaling", json!("yarn")),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2})),
        ("rope_scaling", json!({"factor": 2})),
        ("rope_scaling", json!({"type": "yarn", "factor": 0})),
        ("rope_parameters", json!({"rope_type": "llama3"})),
    ] {
        granite().set(key, value).refused(&[&format!("`{key}")]);
    }
    for (key, value) in [
        ("scoring_func", json!("sigmoid")),
        ("topk_method", json!("greedy")),
        ("norm_topk_prob", json!(false)),
        ("num_key_value_heads", json!(2)),
        ("o_groups", json!(5)),
        ("qk_rope_head_dim", json!(7)),
        ("compress_ratios", json!([0, 4])),
        ("compress_ratios", json!([0, 4, 64])),
    ] {
        v4([4; 3]).set(key, value).refused(&[&format!("`{key}")]);
    }
    granite_gguf().set("rope.scaling.type", json!("longrope")).refused(&["`granitemoe.rope.scaling.type`"]);
    granite_gguf().set("rope.dimension_count", json!(4)).refused(&["`granitemoe.rope.dimension_count`"]);
}

#[test]
fn every_tensor_is_needed_and_checked() {
    for model in [granite(), granite_gguf(), v4([2; 3])] {
        for (name, shape) in &model.tensors {
            let mut wider = shape.clone();
            *wider.last_mut().unwrap() += 1;
            model.clone().with(name, &wider).refused(&[name, &format!("{wider:?}"), &format!("{shape:?}")]);
            // Without an embedding, a GGUF that does not state its vocabulary has none.
            let missing = if name == "token_embd.weight" { "vocab_size" } else { name };
            model.clone().without(name).refused(&[missing]);
        }
    }
}

#[test]
fn no_part_of_a_model_is_silently_left_out() {
    granite().set("num_hidden_layers", json!(1)).refused(&["`model.layers.1.", "`num_hidden_layers`"]);
    granite().set("num_local_experts", json!(3)).refused(&["router", "[4, 16]", "[3, 16]"]);
    granite_gguf().with("blk.0.attn_q.bias", &[16]).refused(&["`blk.0.attn_q.bias`"]);
    v4([4, 5, 4]).refused(&["`layers.1.ffn.gate.weight`", "[5, 8]", "[4, 8]"]);
    v4([3; 3]).with("layers.2.ffn.experts.3.w1.weight", &[6, 8]).refused(&["experts.3.w1", "only 3"]);
    v4([4, 1, 4]).refused(&["layer 1", "uses 2 experts, but there are 1"]);
    v4([4; 3]).set("num_hash_layers", json!(0)).refused(&["tid2eid", "`num_hash_layers`"]);
    v4([4; 3]).set("compress_ratios", json!([0, 4, 0])).refused(&["layers.2.", "`compress_ratios`"]);
    v4([4; 3]).set("qk_rope_head_dim", json!(12)).refused(&["layer 1", "entry 12 of a head of 10"]);
}
