//! Qwen3.8-Flash-Next.

pub(crate) mod releases;

use forebay_format::Format::{Bf16, F32, Fp8, I64};
use serde_json::{Value, json};

use self::releases::{Release, Shape};
use super::mlp::Mlp;
use crate::layouts::{Layout, Model};
use crate::tensors::{Names, Tensors};
use crate::vocabulary::Vocabulary;

/// The last of this many layers has attention.
const INTERVAL: usize = 4;
const STREAMS: usize = 4;
const CONVOLUTION: usize = 4;
const KV_HEADS: usize = 2;
/// The positions that share an index key.
const BLOCK: usize = 4;
/// Counted from 0, where the config counts from 1.
const NGRAM_LAYER: usize = 1;

pub(crate) const END_OF_TEXT: &str = "<|endoftext|>";
pub(crate) const VOCABULARY: Vocabulary = Vocabulary {
    special: &[END_OF_TEXT, "<|im_start|>", "<|im_end|>"],
    plain: &["<think>", "</think>", "<tool_call>", "</tool_call>"],
    spare: 1,
    bos: None,
    eos: "<|im_end|>",
    template: Some(super::qwen_chat::TAGGED),
};

pub(crate) fn model(r: &Release, mut t: Tensors) -> Model {
    let (layout, s) = (r.layout, &Shape::new(r, t.size));
    t.under(["model.language_model.", ""], |t| {
        t.table(["embed_tokens.weight", "token_embd.weight"], r.wide, &[s.vocab, s.hidden]);
        for layer in 0..s.layers {
            if layer == NGRAM_LAYER {
                t.under([&format!("layers.{layer}.ple.ple_embedding."), ""], |t| table(t, s, r));
            }
            t.under([&format!("layers.{layer}."), &format!("blk.{layer}.")], |t| {
                if layer == NGRAM_LAYER {
                    t.under(["ple.", "ple_"], |t| ngrams(t, s, r));
                }
                t.under(["attn_hyper_connection.", "hc_attn_"], |t| mixer(t, s, r, true));
                t.under(["mlp_hyper_connection.", "hc_ffn_"], |t| mixer(t, s, r, true));
                if recurrent(layer) {
                    t.under(["linear_attn.", ""], |t| delta_net(t, s, r));
                } else {
                    t.under(["self_attn.", ""], |t| attention(t, s, r));
                }
                t.under(["mlp.", ""], |t| experts(t, s, r, layer));
            });
        }
        t.under(["hyper_connection_mixer.", "output_hc_"], |t| mixer(t, s, r, false));
    });
    t.matrix(["lm_head.weight", "output.weight"], r.wide, &[s.vocab, s.hidden], 3.0);
    if let Layout::Safetensors { .. } = layout {
        t.matrix(["model.visual.blocks.0.attn.proj.weight", ""], Bf16, &[8, 8], 1.0);
        t.matrix(["mtp.layers.0.mlp.gate.weight", ""], Bf16, &[s.experts, s.hidden], 1.0);
    }
    let config = config(s, r);
    let gguf_keys = gguf_keys(s, r, &config["text_config"]);
    Model {
        layout,
        config,
        architecture: "qwen4exp",
        gguf_keys,
        vocabulary: &VOCABULARY,
        vocab: s.vocab,
        tensors: t,
    }
}

fn recurrent(layer: usize) -> bool {
    !(layer + 1).is_multiple_of(INTERVAL)
}

/// A norm that multiplies by 1 plus its weight. GGUF stores the sum.
fn norm(t: &mut Tensors, r: &Release, names: Names, width: usize) {
    t.floats(names, r.layout.pick(Bf16, F32), &[width], r.layout.pick(0.0, 1.0), 0.3);
}

fn convolution(t: &mut Tensors, r: &Release, gguf_name: &str, channels: usize, gain: f32) {
    let shape = r.layout.pick(vec![channels, 1, CONVOLUTION], vec![channels, CONVOLUTION]);
    t.matrix(["conv1d.weight", gguf_name], r.layout.pick(Bf16, F32), &shape, gain);
}

fn merges_pairs(r: &Release) -> bool {
    r.layout.pick(false, r.merged)
}

fn mixer(t: &mut Tensors, s: &Shape, r: &Release, injects: bool) {
    let (wide, down, inject) =
        (STREAMS * s.hidden, "input_mix_weight_down.weight", "block_inject_weight.weight");
    let merged = injects && merges_pairs(r);
    norm(t, r, ["hc_norm.weight", "norm.weight"], wide);
    if merged {
        t.merged(
            (down, s.mix_rank),
            [inject, "down_inject.weight"],
            r.narrow,
            &[s.mix_rank + STREAMS, wide],
            4.0,
        );
    } else {
        t.matrix([down, "down.weight"], r.narrow, &[s.mix_rank, wide], 4.0);
    }
    t.matrix(["input_mix_weight_up.weight", "up.weight"], r.narrow, &[wide, s.mix_rank], 2.0);
    if injects && !merged {
        t.matrix([inject, "inject.weight"], Bf16, &[STREAMS, wide], 4.0);
    }
}

fn delta_net(t: &mut Tensors, s: &Shape, r: &Release) {
    let float = r.layout.pick(Bf16, F32);
    let values = s.value_heads * s.value_head;
    let channels = 2 * s.key_heads * s.key_head + values;
    let [qkv, z, a, b] = ["in_proj_qkv.weight", "in_proj_z.weight", "in_proj_a.weight", "in_proj_b.weight"];
    if merges_pairs(r) {
        t.merged((qkv, channels), [z, "attn_qkv_gate.weight"], r.wide, &[channels + values, s.hidden], 2.0);
        t.merged(
            (b, s.value_heads),
            [a, "ssm_beta_alpha.weight"],
            float,
            &[2 * s.value_heads, s.hidden],
            2.0,
        );
    } else {
        t.matrix([qkv, "attn_qkv.weight"], r.wide, &[channels, s.hidden], 2.0);
        t.matrix([z, "attn_gate.weight"], r.wide, &[values, s.hidden], 2.0);
        t.matrix([a, "ssm_alpha.weight"], float, &[s.value_heads, s.hidden], 2.0);
        t.matrix([b, "ssm_beta.weight"], float, &[s.value_heads, s.hidden], 2.0);
    }
    convolution(t, r, "ssm_conv1d.weight", channels, 1.0);
    // Slow decay, so that the state outlasts many tokens. GGUF stores -exp(A_log), which must be negative.
    let (mean, deviation) = r.layout.pick((-2.0, 1.0), (-0.18, 0.05));
    t.floats(["A_log", "ssm_a"], float, &[s.value_heads], mean, deviation);
    t.floats(["dt_bias", "ssm_dt.bias"], float, &[s.value_heads], -1.0, 0.5);
    t.norm(["norm.weight", "ssm_norm.weight"], float, s.value_head);
    t.matrix(["out_proj.weight", "ssm_out.weight"], r.narrow, &[s.hidden, values], 0.7);
}

fn attention(t: &mut Tensors, s: &Shape, r: &Release) {
    t.matrix(["q_proj.weight", "attn_q.weight"], r.wide, &[s.heads * 2 * s.head, s.hidden], 2.0);
    t.matrix(["k_proj.weight", "attn_k.weight"], r.wide, &[KV_HEADS * s.head, s.hidden], 2.0);
    t.matrix(["v_proj.weight", "attn_v.weight"], r.wide, &[KV_HEADS * s.head, s.hidden], 2.0);
    t.matrix(["o_proj.weight", "attn_output.weight"], r.narrow, &[s.hidden, s.heads * s.head], 2.0);
    norm(t, r, ["q_norm.weight", "attn_q_norm.weight"], s.head);
    norm(t, r, ["k_norm.weight", "attn_k_norm.weight"], s.head);
    t.under(["indexer."; 2], |t| {
        let split = vec![("q_proj.weight", s.index_heads), ("k_proj.weight", 1)];
        for (gguf_name, heads) in r.layout.pick(vec![("", s.index_heads + 1)], split) {
            t.matrix(["index_qk_proj.weight", gguf_name], Bf16, &[heads * s.index_head, s.hidden], 2.0);
        }
        norm(t, r, ["q_layernorm.weight", "q_norm.weight"], s.index_head);
        norm(t, r, ["k_layernorm.weight", "k_norm.weight"], s.index_head);
    });
}

fn experts(t: &mut Tensors, s: &Shape, r: &Release, layer: usize) {
    let float = r.layout.pick(Bf16, F32);
    let mlp = Mlp {
        hidden: s.hidden,
        inner: s.inner,
        formats: r.experts[layer % r.experts.len()],
        gains: [2.0, 0.7],
    };
    t.router(["gate.weight", "ffn_gate_inp.weight"], float, [s.experts, s.hidden], 2.0);
    if r.layout.pick(r.merged, false) {
        t.matrix(
            ["experts.gate_up_proj", ""],
            mlp.formats[0],
            &[s.experts, 2 * s.inner, s.hidden],
            mlp.gains[0],
        );
        t.matrix(["experts.down_proj", ""], mlp.formats[1], &[s.experts, s.hidden, s.inner], mlp.gains[1]);
    } else {
        mlp.experts(t, r.layout, s.experts);
    }
    Mlp { inner: s.shared_inner, formats: [r.wide, r.narrow], ..mlp }.single(t, ["shared_expert.", "_shexp"]);
    t.matrix(["shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"], float, &[1, s.hidden], 2.0);
}

fn table(t: &mut Tensors, s: &Shape, r: &Release) {
    let (rows, cols) = (s.table_rows(), s.ngram_width / s.ngram_heads);
    if let Layout::Gguf { .. } = r.layout {
        return t.table(
            ["ngram_embedding.shard_*.weight", "per_layer_token_embd.weight"],
            r.table,
            &[rows, cols],
        );
    }
    t.integers(["layer_multipliers", ""], I64, &[3], &s.multipliers());
    t.integers(["ngram_heads_vocab_sizes", ""], I64, &[s.ngram_heads], &s.primes());
    t.integers(["ngram_heads_offsets", ""], I64, &[s.ngram_heads], &s.offsets());
    for part in 0..s.table_parts {
        let (name, shape) = (format!("ngram_embedding.shard_{part}.weight"), [rows / s.table_parts, cols]);
        match r.table {
            Fp8(_) => t.bare_fp8(&name, &shape),
            format => t.table([&name, ""], format, &shape),
        }
    }
    if let Fp8(_) = r.table {
        t.floats(["ngram_embedding.weight_scale", ""], Bf16, &[1], 0.011, 0.0);
    }
}

fn ngrams(t: &mut Tensors, s: &Shape, r: &Release) {
    let wide = STREAMS * s.hidden;
    t.matrix(["key_proj.weight", "key.weight"], r.narrow, &[wide, s.ngram_width], 1.0);
    t.matrix(["value_proj.weight", "value.weight"], r.narrow, &[s.hidden, s.ngram_width], 1.0);
    convolution(t, r, "conv1d.weight", wide, 0.7);
    for name in ["norm_key.weight", "norm_query.weight", "norm_conv.weight"] {
        norm(t, r, [name; 2], wide);
    }
}

fn config(s: &Shape, r: &Release) -> Value {
    let kind = |layer| if recurrent(layer) { "linear_attention" } else { "full_attention" };
    let text = json!({
        "model_type": "qwen4_exp_text",
        "dtype": "bfloat16",
        "vocab_size": s.vocab,
        "bos_token_id": VOCABULARY.id(END_OF_TEXT),
        "eos_token_id": VOCABULARY.id(END_OF_TEXT),
        "tie_word_embeddings": false,
        "max_position_embeddings": 65536,
        "num_hidden_layers": s.layers,
        "layer_types": (0..s.layers).map(kind).collect::<Vec<_>>(),
        "full_attention_interval": INTERVAL,
        "mtp_num_hidden_layers": 1,
        "hidden_size": s.hidden,
        "rms_norm_eps": 1e-3,
        "hc_count": STREAMS,
        "hc_lowrank": s.mix_rank,
        "linear_conv_kernel_dim": CONVOLUTION,
        "linear_num_key_heads": s.key_heads,
        "linear_key_head_dim": s.key_head,
        "linear_num_value_heads": s.value_heads,
        "linear_value_head_dim": s.value_head,
        "output_gate_type": "sigmoid",
        "num_attention_heads": s.heads,
        "num_key_value_heads": KV_HEADS,
        "attention_bias": false,
        "head_dim": s.head,
        "partial_rotary_factor": 0.25,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": true,
            "mrope_section": s.sections,
        },
        "indexer_n_heads": s.index_heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": s.index_head,
        "indexer_compress_ratio": BLOCK,
        "indexer_budget": s.index_budget,
        "num_experts": s.experts,
        "num_experts_per_tok": s.used,
        "moe_intermediate_size": s.inner,
        "shared_expert_intermediate_size": s.shared_inner,
        "hidden_act": "silu",
        "ple_layer_ids": [NGRAM_LAYER + 1],
        "ple_embed_dim": s.ngram_width,
        "ple_conv_kernel_size": CONVOLUTION,
        "ngram_size": 3,
        "heads_per_ngram": s.ngram_heads / 2,
        "ngram_vocab_size_base": s.ngram_base,
        "make_ngram_vocab_size_divisible_by": s.table_multiple,
        "split_ngram_parts": s.table_parts,
    });
    let mut config = json!({
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "tie_word_embeddings": false,
        "text_config": text,
    });
    if let Fp8(_) = r.table {
        config["quantization_config"] = json!({
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_convert": ["ple.ple_embedding.ngram_embedding"],
        });
    }
    config
}

fn gguf_keys(s: &Shape, r: &Release, text: &Value) -> Value {
    let recurrent: Vec<_> = (0..s.layers).map(recurrent).collect();
    let ratios: Vec<_> =
        recurrent.iter().map(|&recurrent| if recurrent || r.lost_ratios { 0 } else { BLOCK }).collect();
    json!({
        "context_length": text["max_position_embeddings"],
        "block_count": s.layers,
        "embedding_length": s.hidden,
        "full_attention_interval": INTERVAL,
        "attention.recurrent_layers": recurrent,
        "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": s.mix_rank,
        "ssm.conv_kernel": CONVOLUTION,
        "ssm.state_size": s.key_head,
        "ssm.group_count": s.key_heads,
        "ssm.time_step_rank": s.value_heads,
        "ssm.inner_size": s.value_heads * s.value_head,
        "attention.head_count": s.heads,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
        "rope.freq_base": text["rope_parameters"]["rope_theta"],
        "rope.dimension_count": s.head / 4,
        "rope.dimension_sections": ([&s.sections[..], &[0]].concat()),
        "attention.compress_ratios": ratios,
        "attention.indexer.head_count": s.index_heads,
        "attention.indexer.key_length": s.index_head,
        "attention.indexer.top_k": s.index_budget,
        "expert_count": s.experts,
        "expert_used_count": s.used,
        "expert_feed_forward_length": s.inner,
        "expert_shared_feed_forward_length": s.shared_inner,
        "embedding_length_per_layer_input": s.ngram_width / s.ngram_heads,
        "ple.layers": [NGRAM_LAYER],
        "ple.ngram_size": text["ngram_size"],
        "ple.heads_per_ngram": text["heads_per_ngram"],
        "ple.conv_kernel": CONVOLUTION,
        "ple.eos_token_id": text["eos_token_id"],
        "ple.layer_multipliers": s.multipliers(),
        "ple.head_offsets": s.offsets(),
        "ple.head_vocab_sizes": s.primes(),
    })
}
