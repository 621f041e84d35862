//! Schemas that cannot be enforced.

use forebay_grammar::{Calls, Demands};
use forebay_text::CallFormat;
use serde_json::json;

use crate::rig::{Rig, Start, demands, tool};
use crate::schemas::{on_a_large_stack, refused};

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_unless_its_tool_is_not_strict() {
    on_a_large_stack(|| {
        let rigs = [CallFormat::Hermes, CallFormat::QwenXml].map(|format| Rig::new(format, true));
        for (schema, reason) in refused() {
            let answer = Demands { answer: Some(&schema), ..demands(&[], Calls::Auto) };
            let error = rigs[0].guide(Start::Answer, answer).err();
            let error = error.unwrap_or_else(|| panic!("{schema:.200}")).to_string();
            assert!(
                error.starts_with("the schema of the response format") && error.contains(reason),
                "{error}"
            );
        }
        for rig in &rigs {
            for value in
                [json!({"not": {}}), json!({"type": "string", "pattern": r"\bx"}), json!({"enum": []})]
            {
                let exotic = json!({"properties": {"a": value}, "required": ["a"]});
                let plain = tool("plain", false, json!({"properties": {"a": {"const": 1}}}));
                let tools = [plain.clone(), tool("odd", true, exotic.clone())];
                let error = rig.guide(Start::Answer, demands(&tools, Calls::Auto)).err().unwrap().to_string();
                assert!(error.starts_with("the tool \"odd\" cannot be enforced: "), "{error}");

                let tools = [plain, tool("odd", false, exotic)];
                let guide = rig.guide(Start::Answer, demands(&tools, Calls::Required)).unwrap().unwrap();
                let call = |name| {
                    rig.follow(guide.clone(), &rig.spell(&rig.write(&[(name, json!({"b": 2}))]), true))
                };
                assert!(call("odd").is_ok() && call("plain").is_err());
            }
        }
    });
}

#[test]
fn a_union_of_references_is_enforced_if_its_branches_cannot_overlap() {
    let pet = |tag, key: &str| {
        let properties = json!({"kind": tag, key: {"type": "array", "minItems": 1.0, "required": null}});
        json!({"type": "object", "properties": properties, "required": ["kind", key]})
    };
    let union = |dog| {
        let branches = json!([{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}, {"type": "null"}]);
        let definitions = json!({"Cat": pet(json!({"const": "cat"}), "naps"), "Dog": dog});
        let properties = json!({"pet": {"oneOf": branches}});
        [tool("f", true, json!({"$defs": definitions, "properties": properties}))]
    };
    let dog = pet(json!({"enum": ["dog", "pup"]}), "walks");
    for rig in [CallFormat::Hermes, CallFormat::QwenXml].map(|format| Rig::new(format, true)) {
        let guide = |dog| rig.guide(Start::Answer, demands(&union(dog), Calls::Required));
        let tagged = guide(dog.clone()).unwrap().unwrap();
        for (pet, fits) in [
            (json!({"kind": "cat", "naps": [1]}), true),
            (json!({"kind": "pup", "walks": [1]}), true),
            (json!(null), true),
            (json!({"kind": "cat", "walks": [1]}), false),
            (json!({"kind": "cat", "naps": []}), false),
        ] {
            let call = rig.write(&[("f", json!({ "pet": pet }))]);
            assert_eq!(rig.follow(tagged.clone(), &rig.spell(&call, true)).is_ok(), fits, "{call}");
        }
        let (mut optional, mut untyped) = (dog.clone(), dog.clone());
        (optional["required"], untyped["type"]) = (json!(["walks"]), json!(["object", "null"]));
        for overlapping in [pet(json!({"enum": ["dog", "cat"]}), "walks"), optional, untyped] {
            assert!(guide(overlapping).err().unwrap().to_string().contains("may overlap"));
        }
    }
}
