//! The service with the test in the engine's place.

use forebay_checkpoint::Checkpoint;
use forebay_sampling::{Logprobs, Sampler, Settings};
use forebay_scheduler::{Cut, Job, Refusal};
use forebay_testbed::Case;
use forebay_text::{ChatOptions, Message, Role};
use futures_util::FutureExt;
use serde_json::json;

use super::*;
use crate::request::{Chat, Event, Finish, Format, Sampling, ToolChoice};

const CONTEXT: usize = 10_000;

#[derive(Default)]
struct Held(Mutex<Vec<Job>>);

impl Queue for Held {
    fn submit(&self, job: Job) -> Result<(), Refusal> {
        lock(&self.0).push(job);
        Ok(())
    }

    fn figures(&self) -> Vec<Figure> {
        Vec::new()
    }
}

struct Rig(Service, Arc<Held>);

impl Rig {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = Checkpoint::open(&Case::DeepseekV4.write(folder.path())).unwrap();
        let model = Model {
            name: "test".into(),
            tokenizer: Tokenizer::load(&checkpoint).unwrap(),
            format: ChatFormat::load(&checkpoint),
            defaults: SamplingDefaults { temperature: Some(1.0), ..SamplingDefaults::default() },
            vocab: Case::VOCAB,
            context: CONTEXT,
        };
        let queue = Arc::new(Held::default());
        Self(Service::new(model, queue.clone()), queue)
    }

    async fn submit(&self, request: Request) -> Result<(Job, Replies), Failure> {
        let replies = self.0.submit(request, None).await?;
        Ok((lock(&self.1.0).pop().unwrap(), replies))
    }

    /// Offers each token of a text in turn, for as long as the first writer goes on.
    fn say(&self, job: &mut Job, text: &str) {
        for token in self.0.shared.model.tokenizer.encode(text).unwrap() {
            let mut logits = [0.0; Case::VOCAB];
            logits[token as usize] = 40.0;
            if job.writers[0].next(&logits).is_none() {
                return;
            }
        }
    }
}

fn request(input: Input) -> Request {
    Request {
        input,
        sampling: Sampling { seed: Some(5), ..Sampling::default() },
        choices: 1,
        max_tokens: None,
        stop: Vec::new(),
        ignore_eos: false,
        logprobs: None,
        format: Format::Text,
    }
}

fn raw() -> Request {
    request(Input::Tokens(vec![7, 8, 9]))
}

fn chat(text: &str, options: ChatOptions, tool_choice: ToolChoice) -> Request {
    let messages = vec![Message::new(Role::User, text)];
    request(Input::Chat(Chat { messages, options, tool_choice, parallel_calls: true }))
}

/// The events that have come.
fn events(replies: &mut Replies) -> Vec<(usize, Event)> {
    std::iter::from_fn(|| replies.next().now_or_never().flatten()).collect()
}

#[tokio::test]
async fn tokens_are_the_samplers_and_logprobs_ignore_the_bias() {
    let rig = Rig::new();
    let mut asked =
        Request { choices: 2, logprobs: Some(3), ignore_eos: true, max_tokens: Some(40), ..raw() };
    let stop = rig.0.shared.model.tokenizer.stop_ids()[0];
    asked.sampling.logit_bias = vec![(stop, 5.0)];
    let (mut job, mut replies) = rig.submit(asked).await.unwrap();
    assert_eq!((&job.prompt[..], job.lasting), (&[7, 8, 9][..], 2));

    let logits: Vec<f32> = (0..Case::VOCAB).map(|id| (id % 7) as f32 * 0.1).collect();
    let (mut biased, scratch) = (logits.clone(), &mut Scratch::default());
    biased[stop as usize] += 5.0;
    for (choice, writer) in job.writers.iter_mut().enumerate() {
        let mut sampler =
            Sampler::new(Settings { seed: 5, ..Settings::default() }).unwrap().for_choice(choice);
        let mut stops = 0;
        for step in 0..40 {
            let token = sampler.sample(&biased, None, 3 + step, scratch).unwrap();
            stops += usize::from(token == stop);
            assert_eq!(writer.next(&logits), (step < 39).then_some(token));
            let events = events(&mut replies);
            let (_, Event::Token(reported)) = &events[0] else { panic!("{events:?}") };
            assert_eq!(reported.chosen.logprob, Logprobs::of(&logits, token, 0, scratch).unwrap().chosen);
            let end = Event::End { finish: Finish::Length, tokens: 40, reasoning_tokens: 0 };
            assert_eq!(events.contains(&(choice, end)), step == 39);
        }
        assert!(stops > 0);
    }
    assert_eq!(replies.next().await, None);
}

#[tokio::test]
async fn each_reply_ends_once_whatever_befalls_the_others() {
    let (mut job, mut replies) = Rig::new().submit(Request { choices: 5, ..raw() }).await.unwrap();
    job.writers[0].cut(Cut::Context);
    job.writers[1].cut(Cut::Fault("broken".into()));
    job.writers[2].cut(Cut::Stopping);
    assert_eq!(job.writers[3].next(&[f32::NAN; Case::VOCAB]), None);
    assert!(job.writers[4].next(&[0.0; Case::VOCAB]).is_some());
    drop(job);
    let ends = events(&mut replies).into_iter().filter_map(|(choice, event)| match event {
        Event::End { finish, .. } => Some(format!("{choice} {finish:?}")),
        Event::Failed(failure) => Some(format!("{choice} {failure:?}")),
        _ => None,
    });
    let expected = [
        "0 Length",
        "1 Internal(\"broken",
        "2 Busy(Stopping)",
        "3 Internal(\"the model gave",
        "4 Internal(\"the engine dropped",
    ];
    let ends: Vec<_> = ends.collect();
    assert!(
        ends.len() == 5 && ends.iter().zip(expected).all(|(end, start)| end.starts_with(start)),
        "{ends:?}"
    );
}

#[tokio::test]
async fn a_client_that_stops_reading_is_abandoned_and_its_memory_returns() {
    let rig = Rig::new();
    let asked = Request { choices: 2, logprobs: Some(20), ignore_eos: true, ..raw() };
    let (mut job, mut replies) = rig.submit(asked).await.unwrap();
    let mut write = || job.writers[0].next(&[0.0; Case::VOCAB]).is_some() && job.writers[1].is_abandoned();
    for _ in 0..4000 {
        assert!(!write() && !events(&mut replies).is_empty());
    }
    assert!((1000..4000).contains(&(0..5000).position(|_| write()).unwrap()));
    assert!(rig.0.shared.pool.claim(pool::SIZE - pool::RESERVE + pool::ALLOWANCE).is_ok());
    assert!(matches!(events(&mut replies)[..], [(0, Event::Failed(_)), (1, Event::Failed(_))]));

    let (job, replies) = rig.submit(raw()).await.unwrap();
    assert!(!job.writers[0].is_abandoned());
    drop(replies);
    assert!(job.writers[0].is_abandoned());
}

#[tokio::test]
async fn a_full_pool_turns_away_only_what_needs_it() {
    let rig = Rig::new();
    let large = || Request { stop: vec!["x".repeat(1000)], ..raw() };
    let everything = rig.0.shared.pool.claim(pool::SIZE - pool::RESERVE + pool::ALLOWANCE).unwrap();
    assert_eq!(rig.submit(large()).await.err(), Some(Failure::Crowded));
    assert!(rig.submit(raw()).await.is_ok());
    drop(everything);
    assert!(rig.submit(large()).await.is_ok());
}

#[tokio::test]
async fn usual_grammars_need_nothing_of_the_pool() {
    let rig = Rig::new();
    let _everything = rig.0.shared.pool.claim(pool::SIZE - pool::RESERVE + pool::ALLOWANCE).unwrap();
    let mut reserve = rig.0.shared.pool.claim(0).unwrap();
    assert!(reserve.resize(pool::RESERVE + pool::ALLOWANCE));
    let properties = json!({"a": {"type": "string", "maxLength": 2000}, "b": {"type": "integer"}});
    let schema = json!({"type": "object", "properties": properties, "required": ["a"]});
    let asked = Request { choices: 128, format: Format::JsonSchema(schema), ..raw() };
    let (mut job, mut replies) = rig.submit(asked).await.unwrap();
    let text = format!("{{\"a\": \"{}\"}}", "x".repeat(100));
    rig.say(&mut job, &format!("{text} and more"));
    let mut said = String::new();
    for (_, event) in events(&mut replies) {
        match event {
            Event::Text(text) => said += &text,
            other => assert!(matches!(other, Event::End { finish: Finish::Stop, .. }), "{other:?}"),
        }
    }
    assert_eq!(said, text);

    // Unread events do need it, and a client that lacks it only because of others may try again.
    let (mut job, mut replies) = rig.submit(raw()).await.unwrap();
    rig.say(&mut job, &"x".repeat(1000));
    assert_eq!(events(&mut replies), [(0, Event::Failed(Failure::Crowded))]);
}

#[tokio::test]
async fn prompt_and_reply_together_fit_the_context() {
    let rig = Rig::new();
    for (prompt, tokens) in [(CONTEXT - 3, 3), (CONTEXT, 1)] {
        let asked = Request { max_tokens: Some(32_000), ..request(Input::Tokens(vec![1; prompt])) };
        let (mut job, mut replies) = rig.submit(asked).await.unwrap();
        rig.say(&mut job, "xxxxxx");
        let end = Event::End { finish: Finish::Length, tokens, reasoning_tokens: 0 };
        assert_eq!(events(&mut replies).last(), Some(&(0, end)));
    }
}

#[tokio::test]
async fn a_format_binds_from_the_start_of_an_answer_that_has_not_begun() {
    let rig = Rig::new();
    let options = ChatOptions { continue_last: true, ..ChatOptions::default() };
    let asked = Request { format: Format::JsonObject, ..chat("Hi", options, ToolChoice::Auto) };
    let (mut job, mut replies) = rig.submit(asked).await.unwrap();
    // The prompt has closed the reasoning, so the model cannot escape into more.
    rig.say(&mut job, "<think>hm");
    assert!(!events(&mut replies).iter().any(|(_, event)| matches!(event, Event::Reasoning(_))));
}

#[tokio::test]
async fn a_prompt_is_measured_against_the_context() {
    let rig = Rig::new();
    let ids = |len| request(Input::Tokens(vec![1; len]));
    assert!(rig.submit(Request { max_tokens: Some(32_000), ..ids(CONTEXT) }).await.is_ok());
    let beyond = Failure::Context { tokens: CONTEXT + 1, context: CONTEXT };
    assert_eq!(rig.submit(ids(CONTEXT + 1)).await.err(), Some(beyond));
    assert_eq!(rig.0.count(Input::Text("xy ".repeat(4000))).await, Ok(12_000));

    let huge = "xy ".repeat(1 << 20);
    for asked in [chat(&huge, ChatOptions::default(), ToolChoice::Auto), request(Input::Text(huge.clone()))] {
        assert_eq!(
            rig.submit(asked).await.err(),
            Some(Failure::Context { tokens: 3 << 20, context: CONTEXT })
        );
    }
}

#[tokio::test]
async fn a_request_that_the_model_cannot_honour_names_its_field() {
    let rig = Rig::new();
    let function = json!({"name": "f", "strict": true, "parameters": {"not": {}}});
    let tools = || ChatOptions { tools: vec![json!({"function": function})], ..ChatOptions::default() };
    let mut biased = raw();
    biased.sampling.logit_bias = vec![(Case::VOCAB as u32, 1.0)];
    for (asked, named, said) in [
        (request(Input::Text(String::new())), "prompt", "is empty"),
        (request(Input::Tokens(vec![Case::VOCAB as u32])), "prompt", "are below 283"),
        (biased, "logit_bias", "are below 283"),
        (chat("Hi", ChatOptions::default(), ToolChoice::Required), "tool_choice", "has no function"),
        (chat("Hi", tools(), ToolChoice::Named("g".into())), "tool_choice", "is not in `tools`"),
        (chat("Hi", tools(), ToolChoice::Auto), "tools", "`not` is not supported"),
    ] {
        let Some(Failure::Invalid { field, message }) = rig.submit(asked).await.err() else {
            panic!("{said}")
        };
        assert!(field.as_deref() == Some(named) && message.contains(said), "{field:?}: {message}");
    }
}

#[tokio::test]
async fn only_a_chat_has_reasoning_and_calls() {
    let rig = Rig::new();
    let text = "hm</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"f\">\n</｜DSML｜invoke><｜end▁of▁sentence｜>";
    let tools = vec![json!({"type": "function", "function": {"name": "f"}})];
    let asked =
        chat("Hi", ChatOptions { thinking: Some(true), tools, ..ChatOptions::default() }, ToolChoice::Auto);
    let all = rig.0.shared.model.tokenizer.encode(text).unwrap().len();
    for (asked, finish, tokens, reasoning_tokens) in [
        (asked.clone(), Finish::Calls, all, 3),
        (Request { max_tokens: Some(all - 3), ..asked }, Finish::Length, all - 3, 3),
        (raw(), Finish::Stop, all, 0),
    ] {
        let (mut job, mut replies) = rig.submit(asked).await.unwrap();
        rig.say(&mut job, text);
        let events = events(&mut replies);
        assert_eq!(events.contains(&(0, Event::Call("f".into()))), reasoning_tokens > 0);
        assert_eq!(events.last(), Some(&(0, Event::End { finish, tokens, reasoning_tokens })));
    }
}
