//! The real configurations, with synthetic headers of the releases' names, types and shapes.

use forebay_checkpoint::{Checkpoint, read_json};
use forebay_testbed::shared;
use serde_json::Value;

use crate::hollow::{Entry, write_safetensors};

/// How a release stores a matrix.
#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Bf16,
    /// With the name and type of its scales.
    Fp8(&'static str, &'static str),
    Fp4,
    Nvfp4,
}

const V3_FP8: Stored = Stored::Fp8("weight_scale_inv", "F32");
const V4_FP8: Stored = Stored::Fp8("scale", "F8_E8M0");
const MLP: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

struct Release<'a> {
    config: &'a Value,
    /// How it stores its routed experts.
    experts: Stored,
    prefix: String,
    entries: Vec<Entry>,
}

impl Release<'_> {
    fn sizes<const N: usize>(&self, keys: &str) -> [usize; N] {
        let sizes = keys.split_whitespace().map(|key| self.config[key].as_u64().unwrap_or(0) as usize);
        sizes.collect::<Vec<_>>().try_into().unwrap()
    }

    fn tensor(&mut self, name: &str, dtype: &'static str, shape: &[usize]) {
        self.entries.push((format!("{}{name}", self.prefix), dtype, shape.to_vec()));
    }

    /// The BF16 weight of each of several modules.
    fn plain(&mut self, modules: &str, shape: &[usize]) {
        modules.split(' ').for_each(|module| self.tensor(&format!("{module}.weight"), "BF16", shape));
    }

    fn matrix(&mut self, module: &str, stored: Stored, rows: usize, cols: usize) {
        let mut add = |name, dtype, shape: &[usize]| self.tensor(&format!("{module}.{name}"), dtype, shape);
        match stored {
            Stored::Bf16 => add("weight", "BF16", &[rows, cols]),
            Stored::Fp8(name, dtype) => {
                add("weight", "F8_E4M3", &[rows, cols]);
                add(name, dtype, &[rows.div_ceil(128), cols.div_ceil(128)]);
            }
            Stored::Fp4 => {
                add("weight", "I8", &[rows, cols / 2]);
                add("scale", "F8_E8M0", &[rows, cols / 32]);
            }
            Stored::Nvfp4 => {
                add("weight", "U8", &[rows, cols / 2]);
                add("weight_scale", "F8_E4M3", &[rows, cols / 16]);
                add("weight_scale_2", "F32", &[]);
            }
        }
    }

    fn mlp(&mut self, module: &str, [gate, up, down]: [&str; 3], stored: Stored, inner: usize) {
        let [hidden] = self.sizes("hidden_size");
        for (name, rows, cols) in [(gate, inner, hidden), (up, inner, hidden), (down, hidden, inner)] {
            self.matrix(&format!("{module}.{name}"), stored, rows, cols);
        }
    }

    fn routed(&mut self, module: &str, names: [&str; 3], count_key: &str) {
        let [count, inner, hidden] = self.sizes(&format!("{count_key} moe_intermediate_size hidden_size"));
        self.plain(&format!("{module}.gate"), &[count, hidden]);
        (0..count).for_each(|id| self.mlp(&format!("{module}.experts.{id}"), names, self.experts, inner));
    }

    fn layers(&mut self, prefix: &str, mut layer: impl FnMut(&mut Self, usize)) {
        for index in 0..self.sizes::<1>("num_hidden_layers")[0] {
            self.prefix = format!("{prefix}layers.{index}.");
            layer(self, index);
        }
    }

    /// The frame that Granite, Qwen3 and DeepSeek up to V3.2 share.
    fn decoder(&mut self, mut layer: impl FnMut(&mut Self, usize)) {
        let [vocab, hidden] = self.sizes("vocab_size hidden_size");
        self.plain("model.embed_tokens", &[vocab, hidden]);
        if self.config["tie_word_embeddings"] != true {
            self.plain("lm_head", &[vocab, hidden]);
        }
        self.plain("model.norm", &[hidden]);
        self.layers("model.", |r, index| {
            r.plain("input_layernorm post_attention_layernorm", &[hidden]);
            layer(r, index);
        });
    }

    fn attention(&mut self, head: usize, query_head: usize) {
        let [hidden, heads, kv_heads] = self.sizes("hidden_size num_attention_heads num_key_value_heads");
        self.plain("self_attn.q_proj", &[heads * query_head, hidden]);
        self.plain("self_attn.k_proj self_attn.v_proj", &[kv_heads * head, hidden]);
        self.plain("self_attn.o_proj", &[hidden, heads * head]);
    }
}

fn granite(r: &mut Release) {
    let [hidden, heads, count, inner] =
        r.sizes("hidden_size num_attention_heads num_local_experts intermediate_size");
    r.decoder(|r, _| {
        r.attention(hidden / heads, hidden / heads);
        r.plain("block_sparse_moe.router.layer", &[count, hidden]);
        r.plain("block_sparse_moe.input_linear", &[count, 2 * inner, hidden]);
        r.plain("block_sparse_moe.output_linear", &[count, hidden, inner]);
    });
}

fn qwen3(r: &mut Release) {
    let [head] = r.sizes("head_dim");
    r.decoder(|r, _| {
        r.attention(head, head);
        r.plain("self_attn.q_norm self_attn.k_norm", &[head]);
        r.routed("mlp", MLP, "num_experts");
    });
}

fn deepseek(r: &mut Release) {
    let [hidden, heads, q_rank, rank] = r.sizes("hidden_size num_attention_heads q_lora_rank kv_lora_rank");
    let [plain, span, value] = r.sizes("qk_nope_head_dim qk_rope_head_dim v_head_dim");
    let [dense, wide, count] = r.sizes("first_k_dense_replace intermediate_size n_routed_experts");
    let [shared, inner] = r.sizes("n_shared_experts moe_intermediate_size");
    let ([index_heads, index_head], stored) = (r.sizes("index_n_heads index_head_dim"), r.experts);
    r.decoder(|r, layer| {
        if q_rank == 0 {
            r.matrix("self_attn.q_proj", stored, heads * (plain + span), hidden);
        } else {
            r.matrix("self_attn.q_a_proj", stored, q_rank, hidden);
            r.plain("self_attn.q_a_layernorm", &[q_rank]);
            r.matrix("self_attn.q_b_proj", stored, heads * (plain + span), q_rank);
        }
        r.matrix("self_attn.kv_a_proj_with_mqa", stored, rank + span, hidden);
        r.plain("self_attn.kv_a_layernorm", &[rank]);
        r.matrix("self_attn.kv_b_proj", stored, heads * (plain + value), rank);
        r.matrix("self_attn.o_proj", stored, hidden, heads * value);
        if index_heads > 0 {
            r.matrix("self_attn.indexer.wq_b", stored, index_heads * index_head, q_rank);
            r.matrix("self_attn.indexer.wk", stored, index_head, hidden);
            r.plain("self_attn.indexer.weights_proj", &[index_heads, hidden]);
            r.tensor("self_attn.indexer.k_norm.weight", "F32", &[index_head]);
            r.tensor("self_attn.indexer.k_norm.bias", "F32", &[index_head]);
        }
        if layer < dense {
            return r.mlp("mlp", MLP, stored, wide);
        }
        r.routed("mlp", MLP, "n_routed_experts");
        r.mlp("mlp.shared_experts", MLP, stored, shared * inner);
        if r.config["scoring_func"] == "sigmoid" {
            r.tensor("mlp.gate.e_score_correction_bias", "F32", &[count]);
        }
    });
}

fn v4(r: &mut Release) {
    let [vocab, hidden, streams, hashed] = r.sizes("vocab_size hidden_size hc_mult num_hash_layers");
    let [heads, head, rank] = r.sizes("num_attention_heads head_dim q_lora_rank");
    let [groups, o_rank, index_heads, index_head] =
        r.sizes("o_groups o_lora_rank index_n_heads index_head_dim");
    let [count, used, inner] = r.sizes("n_routed_experts num_experts_per_tok moe_intermediate_size");
    let mixer = |r: &mut Release, name: &str, rows: usize, scales: usize| {
        r.tensor(&format!("hc_{name}_fn"), "F32", &[rows, streams * hidden]);
        r.tensor(&format!("hc_{name}_base"), "F32", &[rows]);
        r.tensor(&format!("hc_{name}_scale"), "F32", &[scales]);
    };
    let compressor = |r: &mut Release, owner: &str, ratio: usize, width: usize| {
        let rows = if ratio == 4 { 2 * width } else { width };
        r.plain(&format!("{owner}.compressor.wkv {owner}.compressor.wgate"), &[rows, hidden]);
        r.plain(&format!("{owner}.compressor.norm"), &[width]);
        r.tensor(&format!("{owner}.compressor.ape"), "F32", &[ratio, rows]);
    };
    r.plain("embed head", &[vocab, hidden]);
    r.plain("norm", &[hidden]);
    mixer(r, "head", streams, 1);
    r.layers("", |r, layer| {
        ["attn", "ffn"].iter().for_each(|name| mixer(r, name, streams * (streams + 2), 3));
        r.plain("attn_norm ffn_norm", &[hidden]);
        r.plain("attn.q_norm", &[rank]);
        r.plain("attn.kv_norm", &[head]);
        r.tensor("attn.attn_sink", "F32", &[heads]);
        r.matrix("attn.wq_a", V4_FP8, rank, hidden);
        r.matrix("attn.wq_b", V4_FP8, heads * head, rank);
        r.matrix("attn.wkv", V4_FP8, head, hidden);
        r.matrix("attn.wo_a", V4_FP8, groups * o_rank, heads * head / groups);
        r.matrix("attn.wo_b", V4_FP8, hidden, groups * o_rank);
        let ratio = r.config["compress_ratios"][layer].as_u64().unwrap() as usize;
        if ratio > 0 {
            compressor(r, "attn", ratio, head);
        }
        if ratio == 4 {
            compressor(r, "attn.indexer", ratio, index_head);
            r.matrix("attn.indexer.wq_b", V4_FP8, index_heads * index_head, rank);
            r.plain("attn.indexer.weights_proj", &[index_heads, hidden]);
        }
        if layer < hashed {
            r.tensor("ffn.gate.tid2eid", "I64", &[vocab, used]);
        } else {
            r.tensor("ffn.gate.bias", "F32", &[count]);
        }
        r.routed("ffn", ["w1", "w3", "w2"], "n_routed_experts");
        r.mlp("ffn.shared_experts", ["w1", "w3", "w2"], V4_FP8, inner);
    });
}

fn qwen4(r: &mut Release) {
    let [vocab, hidden, streams, rank] = r.sizes("vocab_size hidden_size hc_count hc_lowrank");
    let [key_heads, key_head] = r.sizes("linear_num_key_heads linear_key_head_dim");
    let [heads, value_head] = r.sizes("linear_num_value_heads linear_value_head_dim");
    let [head, index_heads, index_head] = r.sizes("head_dim indexer_n_heads indexer_head_dim");
    let [shared, parts] = r.sizes("shared_expert_intermediate_size split_ngram_parts");
    let (wide, values) = (streams * hidden, heads * value_head);
    let mixer = |r: &mut Release, name: &str| {
        r.plain(&format!("{name}.hc_norm"), &[wide]);
        r.plain(&format!("{name}.input_mix_weight_down"), &[rank, wide]);
        r.plain(&format!("{name}.input_mix_weight_up"), &[wide, rank]);
    };
    r.plain("model.language_model.embed_tokens lm_head", &[vocab, hidden]);
    mixer(r, "model.language_model.hyper_connection_mixer");
    r.layers("model.language_model.", |r, layer| {
        for name in ["attn_hyper_connection", "mlp_hyper_connection"] {
            mixer(r, name);
            r.plain(&format!("{name}.block_inject_weight"), &[streams, wide]);
        }
        r.routed("mlp", MLP, "num_experts");
        r.mlp("mlp.shared_expert", MLP, Stored::Bf16, shared);
        r.plain("mlp.shared_expert_gate", &[1, hidden]);
        if r.config["layer_types"][layer] == "linear_attention" {
            r.plain("linear_attn.in_proj_qkv", &[2 * key_heads * key_head + values, hidden]);
            r.plain("linear_attn.conv1d", &[2 * key_heads * key_head + values, 1, 4]);
            r.plain("linear_attn.in_proj_z", &[values, hidden]);
            r.plain("linear_attn.in_proj_a linear_attn.in_proj_b", &[heads, hidden]);
            r.plain("linear_attn.norm", &[value_head]);
            r.plain("linear_attn.out_proj", &[hidden, values]);
            r.tensor("linear_attn.A_log", "BF16", &[heads]);
            r.tensor("linear_attn.dt_bias", "BF16", &[heads]);
        } else {
            r.attention(head, 2 * head);
            r.plain("self_attn.q_norm self_attn.k_norm", &[head]);
            r.plain("self_attn.indexer.index_qk_proj", &[(index_heads + 1) * index_head, hidden]);
            r.plain("self_attn.indexer.q_layernorm self_attn.indexer.k_layernorm", &[index_head]);
        }
        if layer == 1 {
            r.plain("ple.key_proj", &[wide, hidden]);
            r.plain("ple.value_proj", &[hidden, hidden]);
            r.plain("ple.norm_key ple.norm_query ple.norm_conv", &[wide]);
            r.plain("ple.conv1d", &[wide, 1, 4]);
            r.prefix += "ple.ple_embedding.";
            r.tensor("layer_multipliers", "I64", &[3]);
            r.tensor("ngram_heads_vocab_sizes", "I64", &[16]);
            r.tensor("ngram_heads_offsets", "I64", &[16]);
            r.tensor("ngram_embedding.weight_scale", "BF16", &[1]);
            for part in 0..parts {
                r.tensor(&format!("ngram_embedding.shard_{part}.weight"), "F8_E4M3", &[2_500_012, 160]);
            }
        }
    });
}

#[test]
#[ignore = "needs the shared test data"]
fn shared_real_configurations_have_the_published_experts() {
    // Layers with experts, experts in each, those used, and the bytes of one. NVFP4's published
    // size leaves out the three factors of 4 bytes.
    let releases = [
        ("granite-3.1-1b-a400m-instruct", granite as fn(&mut Release), Stored::Bf16, [24, 32, 8, 3_145_728]),
        ("Qwen3-30B-A3B", qwen3, Stored::Bf16, [48, 128, 8, 9_437_184]),
        ("DeepSeek-V2-Lite", deepseek, Stored::Bf16, [26, 64, 6, 17_301_504]),
        ("DeepSeek-V3", deepseek, V3_FP8, [58, 256, 8, 44_050_944]),
        ("DeepSeek-V3.2", deepseek, V3_FP8, [58, 256, 8, 44_050_944]),
        ("DeepSeek-V4-Flash", v4, Stored::Fp4, [43, 256, 6, 13_369_344]),
        ("DeepSeek-V4-Flash-0731", v4, Stored::Fp4, [43, 256, 6, 13_369_344]),
        ("DeepSeek-V4-Flash-0731-REAP-160", v4, Stored::Fp4, [43, 160, 6, 13_369_344]),
        ("DeepSeek-V4-Flash-NVFP4", v4, Stored::Nvfp4, [43, 256, 6, 14_155_776 + 12]),
        ("Qwen3.8-Flash-Next", qwen4, Stored::Fp8("weight_scale_inv", "BF16"), [48, 512, 10, 4_915_800]),
    ];
    let folders = std::fs::read_dir(shared("models")).unwrap();
    assert_eq!(folders.filter(|entry| entry.as_ref().unwrap().path().is_dir()).count(), releases.len());
    for (name, declare, experts, expected) in releases {
        let config = read_json(&shared(&format!("models/{name}/config.json"))).unwrap();
        let text = config.get("text_config").unwrap_or(&config);
        let mut release = Release { config: text, experts, prefix: String::new(), entries: Vec::new() };
        declare(&mut release);
        let folder = tempfile::tempdir().unwrap();
        write_safetensors(folder.path(), &config, release.entries.into_iter());
        let program = forebay_models::build(&Checkpoint::open(folder.path()).unwrap()).expect(name);
        assert_eq!(config["model_type"], program.architecture);
        assert_eq!(program.banks.len(), expected[0], "{name}");
        for bank in &program.banks {
            assert_eq!([bank.experts.len(), bank.used], expected[1..3], "{name}");
            assert!(bank.experts.iter().all(|expert| expert.bytes() == expected[3]), "{name}");
        }
    }
}
