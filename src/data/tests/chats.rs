//! Chats: their layouts, their targets, and their rows.

use serde_json::{Value, json};

use super::*;
use crate::data::config::{ChatOptions, TokenizerChoice};
use crate::fuzz::fuzz;
use crate::random::Random;

pub(in crate::data) const REASONING: &str = include_str!("../../../tests/templates/reasoning.jinja");
pub(in crate::data) const MARKED: &str = include_str!("../../../tests/templates/marked.jinja");

/// A byte-level tokenizer with two special tokens, and these files beside it.
pub(super) fn tokenizer_with(config: Value, files: &[(&str, &str)]) -> Result<Tokenizer> {
    let mut alphabet = Vec::from_iter(::tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet());
    alphabet.sort();
    let tokens = alphabet.iter().map(char::to_string).chain(["ĊĊ", "Ġa"].map(str::to_owned));
    let special = |id, text| {
        json!({"id": id, "content": text, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    let file = json!({
        "version": "1.0",
        "added_tokens": [special(258, "<|im_start|>"), special(259, "<|im_end|>"), special(260, "<|endoftext|>")],
        "pre_tokenizer": byte_level, "post_processor": byte_level, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": Value::from_iter(tokens.zip(0..)), "merges": [["Ċ", "Ċ"], ["Ġ", "a"]]},
    });
    let folder = tempfile::tempdir().unwrap();
    let (file, config) = (file.to_string(), config.to_string());
    for (name, content) in [(TOKENIZER_FILE, &*file), ("tokenizer_config.json", &config)].iter().chain(files) {
        fs::create_dir_all(folder.path().join(name).parent().unwrap()).unwrap();
        fs::write(folder.path().join(name), content).unwrap();
    }
    Tokenizer::open(&TokenizerChoice::File(folder.path().to_owned()), None)
}

/// Its pad token is its end token.
pub(in crate::data) fn templated(template: &str) -> Tokenizer {
    let end = "<|im_end|>";
    let config = json!({"bos_token": {"content": "<|im_start|>"}, "eos_token": end, "pad_token": end});
    tokenizer_with(config, &[("chat_template.jinja", template)]).unwrap()
}

pub(super) fn overridden(tokenizer: Tokenizer, template: &[u8]) -> Result<Tokenizer> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, template).unwrap();
    let options = ChatOptions { chat_template: Some(file.path().to_owned()), chat_date: "2024-02-29".parse().ok() };
    tokenizer.with_chat(&options, None)
}

/// A user and an assistant take turns.
pub(super) fn chat(contents: &[&str]) -> Value {
    let message = |(content, role)| json!({"role": role, "content": content});
    json!({"messages": Value::from_iter(contents.iter().zip(["user", "assistant"].iter().cycle()).map(message))})
}

fn corpus(rows: &[Value], tokenizer: &Tokenizer) -> Result<Corpus> {
    let lines: String = rows.iter().map(|row| format!("{row}\n")).collect();
    corpus_of("a.jsonl", lines.as_bytes(), tokenizer, &ReadOptions::default())
}

fn with_brackets(row: &ShownRow) -> String {
    let spans = row.pieces.iter().flat_map(|piece| &piece.spans);
    spans.map(|span| if span.target { format!("«{}»", span.text) } else { span.text.clone() }).collect()
}

/// The row's text, with its targets in brackets.
pub(super) fn shown(row: &Value, tokenizer: &Tokenizer) -> Result<String> {
    shown_with(row, tokenizer, &ReadOptions::default())
}

pub(super) fn shown_with(row: &Value, tokenizer: &Tokenizer, options: &ReadOptions) -> Result<String> {
    let corpus = corpus_of("a.jsonl", row.to_string().as_bytes(), tokenizer, options)?;
    Ok(with_brackets(&corpus.preview(1, Lengths::given(usize::MAX), tokenizer)?[0]))
}

fn with_tools() -> Value {
    let call = json!({"type": "function", "function": {"name": "add", "arguments": {"y": 1, "x": "<&'"}}});
    json!({"tools": [{"name": "add"}], "messages": [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": null, "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "two", "tool_calls": null},
    ]})
}

#[test]
fn every_layout_of_a_chat_gives_its_answer_and_end_token_as_targets() {
    let parts = json!([{"type": "text", "text": "4"}, "2"]);
    for row in [
        chat(&["q", "42"]),
        json!({"prompt": "q", "completion": "42", "id": 7}),
        json!({"prompt": [{"role": "user", "content": "q"}], "completion": [{"role": "assistant", "content": parts}]}),
        json!({"prompt": "q", "completion": parts, "messages": null, "text": null}),
        json!({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "42"}], "system": ""}),
        json!({"prompt": "a note", "messages": chat(&["q", "42"])["messages"].to_string()}),
    ] {
        assert_eq!(shown(&row, &Tokenizer::Bytes).unwrap(), "User:\nq\nAssistant:\n«42<end>»\n", "{row}");
    }
    let options = ReadOptions { text_field: Some("chosen".to_owned()), ..ReadOptions::default() };
    let named = json!({"text": "other", "chosen": chat(&["q", "42"])["messages"]}).to_string();
    let named = corpus_of("a.json", named.as_bytes(), &Tokenizer::Bytes, &options).unwrap();
    assert_eq!(
        (named.text_bytes(), named.targets_by_document(Lengths::of_own_model(1)).next().unwrap().unwrap()),
        (Some(2), 0..3)
    );
}

#[test]
fn without_markers_and_with_dropped_reasoning_exactly_the_answers_are_targets() {
    let row = chat(&["a", "<think>x</think>\n\na", "a <|im_end|>", " <think>y</think>a "]);
    assert_eq!(
        shown(&row, &templated(REASONING)).unwrap(),
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n«a<|im_end|>»\n<|im_start|>user\na <|im_end|><|im_end|>\n\
         <|im_start|>assistant\n«<think>y</think>a<|im_end|>»\n"
    );
}

#[test]
fn the_last_end_token_is_a_target_though_it_is_the_pad_token() {
    let tokenizer = templated("{% for m in messages %}{{ m.content }}{{ pad_token }}{% endfor %}");
    let batch = corpus(&[chat(&["q", ""])], &tokenizer).unwrap().batches(Lengths::given(9), 9).next().unwrap().unwrap();
    assert_eq!((batch.inputs[1], &batch.targets[..]), (259, &[NO_TARGET, 259][..]));
}

#[test]
fn a_tool_call_is_a_target_and_its_result_is_not() {
    let expected = "<|im_start|>tools\n{\"name\": \"add\"}<|im_end|>\n<|im_start|>user\nq<|im_end|>\n\
        <|im_start|>assistant\n«<call>{\"name\": \"add\", \"arguments\": {\"y\": 1, \"x\": \"<&'\"}}</call><|im_end|>»\n\
        <|im_start|>tool add\n2<|im_end|>\n<|im_start|>assistant\n«two<|im_end|>»\n";
    let call = with_tools()["messages"][1]["tool_calls"][0]["function"].to_string();
    let turns = [("human", "q"), ("function_call", &call), ("observation", "2"), ("gpt", "two")];
    let turns = turns.map(|(from, value)| json!({"from": from, "value": value}));
    let strict = "{% if messages[2] and not messages[1].tool_calls %}{{ raise_exception('no call') }}{% endif %}";
    for template in [REASONING, &format!("{strict}{REASONING}")] {
        for row in [with_tools(), json!({"conversations": turns, "tools": r#"[{"name": "add"}]"#})] {
            assert_eq!(shown(&row, &templated(template)).unwrap(), expected);
        }
    }
}

#[test]
fn targets_start_where_the_generation_prompt_ends_and_take_a_token_that_lies_across_it() {
    let turns = "{% for m in messages %}{{ m.role[0] }}:{{ '()' if loop.last and m.role == 'assistant' }} {{ m.content }} \
                 {{ eos_token }}{% endfor %}";
    let prompted = |prompt: &str| templated(&format!("{turns}{{{{ '{prompt}' if add_generation_prompt }}}}"));
    let row = chat(&["q", "a", "q", "b"]);
    let text =
        |first: &str, last: &str| format!("u: q <|im_end|>a:{first} <|im_end|>»u: q <|im_end|>a:{last} <|im_end|>»");
    assert_eq!(shown(&row, &prompted("a:")).unwrap(), text("« a", "«() b"));
    assert_eq!(shown(&row, &prompted("a:() ")).unwrap(), text("« a", "() «b"));
}

#[test]
fn markers_give_the_targets_and_an_earlier_answer_can_be_left_out() {
    let text = |first: &str| format!("<|im_start|>\n[USER] q\n[answer]\n{first}\n[USER] r\n[answer]\n«b<|im_end|>»\n");
    let all = chat(&["q", "a", "r", "b"]);
    let mut weighted = all.clone();
    weighted["messages"][1]["weight"] = 0.into();
    let (before, last) = all["messages"].as_array().unwrap().split_at(3);
    let end_outside = MARKED
        .replace("{{ eos_token }}\n        {%- endgeneration %}", "{% endgeneration %}{{ eos_token -}}\n{{ '\n' -}}");
    for tokenizer in [templated(MARKED), templated(&end_outside), templated(&MARKED.replace('\n', "\r\n"))] {
        assert_eq!(shown(&all, &tokenizer).unwrap(), text("«a<|im_end|>»"));
        for row in [&weighted, &json!({"prompt": before, "completion": last})] {
            assert_eq!(shown(row, &tokenizer).unwrap(), text("a<|im_end|>"));
        }
    }
    let odd = templated(
        "{{ messages[0].content }}{% generation %}!{{ eos_token }}{% endgeneration %}{{ messages[1].content }}",
    );
    assert_eq!(shown(&chat(&["q", "a"]), &odd).unwrap(), "q«!<|im_end|>»a");
}

#[test]
fn labels_pick_the_targets_of_ids() {
    let read = |labels: Value| shown(&json!({"input_ids": [5, 6, 7, 8], "labels": labels}), &Tokenizer::Bytes);
    assert_eq!(read(json!([5, -100, 7, -100])).unwrap(), "<5><6>«<7>»<8>");
    assert_eq!(read(json!([5.0, -100.0, 7.0, -100.0])).unwrap(), "<5><6>«<7>»<8>");
    for unused in
        [json!([-100, 6, 7, 8]), json!(3), json!(["spam"]), json!([1]), json!("ham"), json!([0.0, 1.0, 0.0, 0.5])]
    {
        assert_eq!(read(unused).unwrap(), "<5>«<6><7><8>»");
    }
    for wrong in [
        json!([6, 7, 8, -100]),
        json!([-100, 6]),
        json!([null, null, 7, 8]),
        json!(["n/a", -100, 7, 8]),
        json!("[-100, -100, ..., 8]"),
    ] {
        assert!(read(wrong).unwrap_err().to_string().contains("a.jsonl:1: `labels` must repeat `input_ids`"));
    }
}

#[test]
fn a_faulty_chat_is_refused_with_its_line_and_cause() {
    let said = |message: Value| json!({"messages": [message]});
    for (row, phrase) in [
        (json!({"messages": "hi"}), ":1: `messages` must be a list"),
        (said(json!("hi")), ":1: message 1 of `messages` must be an object"),
        (said(json!({"content": "a"})), "needs a `role`"),
        (said(json!({"role": "user"})), "has no `content`"),
        (said(json!({"role": "assistant ", "content": "a"})), "the `role` \"assistant \", which is not one word"),
        (said(json!({"role": "user", "content": [{"type": "image"}]})), "a part of type \"image\""),
        (said(json!({"role": "assistant", "content": "a", "weight": 0.5})), "`weight` other than 0 or 1"),
        (
            said(json!({"role": "critic", "content": "a"})),
            "chat_template.jinja: line 4: it refuses this chat: no role critic",
        ),
        (json!({"conversations": [{"from": "Ann", "value": "a"}]}), "is from \"Ann\""),
        (json!({"prompt": "q"}), "its fields with a value are [\"prompt\"]"),
        (json!({"prompt": "q", "completion": true}), "`completion` must hold a string"),
        (json!({"prompt": "q", "completion": "a", "messages": ["m"]}), "more than one of"),
        (json!({"prompt": "q", "completion": "a", "tools": "add"}), "`tools` must be a list"),
        (chat(&["q"]), "no chat has an answer"),
        (chat(&["q"; 4097]), "4097 messages"),
        (chat(&["q", &"a".repeat(16 << 20)]), "the chat is over 16 MiB"),
    ] {
        let error = shown(&row, &templated(REASONING)).unwrap_err();
        assert!(error.exit_status() == 2 && error.to_string().contains(phrase), "{phrase:?} not in: {error}");
    }
}

/// Chats and texts of any length. Each token is its own number, so a target says where it is from.
#[test]
fn rows_lose_only_the_end_of_a_long_chat_on_either_side_of_any_cut() {
    for (case, packing) in (0..60).flat_map(|case| [(case, Packing::InOrder), (case, Packing::BestFit)]) {
        let (random, mut draws) = (Random::new(case, "chats"), 0..);
        let mut below = |bound: u64| random.u64(draws.next().unwrap()) % bound;
        let (seq_len, mut next, mut rows, mut targets, mut whole) = (1 + below(9) as usize, 0, vec![], vec![], vec![]);
        // In every other case a chat may be longer than the usual rows.
        let lengths = Lengths { text: seq_len, chat: seq_len + (case % 2 * below(8)) as usize };
        for number in 0..9 {
            let ids = Vec::from_iter(next..next + 3 + below(11) as i64);
            next += ids.len() as i64;
            // The first and the last are chats with a target.
            let is_chat = number % 8 == 0 || below(4) > 0;
            let mut is_target = |at| at > 0 && (!is_chat || at > 1 && (number % 8 == 0 || below(3) == 0));
            let labels = Vec::from_iter((0..).zip(&ids).map(|(at, &id)| if is_target(at) { id } else { -100 }));
            let kept = &labels[..if is_chat { labels.len().min(lengths.chat + 1) } else { labels.len() }];
            targets.extend(kept.iter().filter_map(|&id| u32::try_from(id).ok()));
            if is_chat && kept.iter().any(|&id| id >= 0) {
                whole.push((ids[0] as u32, kept.len() - 1));
            }
            rows.push(json!({"input_ids": ids, "labels": labels}));
        }
        let mut head = corpus(&rows, &Tokenizer::Bytes).unwrap();
        let tail = head.split_off(1 + below(next as u64 - 1) as usize).unwrap();
        assert!(head.has_target().unwrap() && tail.has_target().unwrap());
        // It may be the last token of a text, and then opens no row.
        let first_held_out = head.token_count() as u32;
        targets.retain(|&id| id != first_held_out);

        let (mut all, mut counted) = (Batch::default(), 0);
        for side in [head, tail] {
            counted += side.targets_by_document(lengths).last().unwrap().unwrap().end;
            let rows = Rows::packed_with_chats(side, lengths, packing).unwrap();
            for row in 0..rows.len() {
                let before = all.clone();
                rows.append(row, &mut all).unwrap();
                let limit = if all.lengths.len() == before.lengths.len() + 1 { lengths.chat } else { seq_len };
                assert!(all.inputs.len() - before.inputs.len() <= limit && all.target_count() > before.target_count());
            }
        }
        let mut trained = all.scored_targets();
        if packing == Packing::BestFit {
            trained.sort_unstable();
        }
        assert_eq!(trained, targets);
        assert_eq!(counted, targets.len());
        let pieces =
            all.lengths.iter().scan(0, |at, &length| Some((all.inputs[std::mem::replace(at, *at + length)], length)));
        let pieces = Vec::from_iter(pieces);
        assert!(whole.iter().all(|chat| pieces.contains(chat)), "case {case}");
    }
}

#[test]
fn chats_that_fit_together_share_a_row() {
    let corpus = corpus(&vec![chat(&["q", "a"]); 5], &Tokenizer::Bytes).unwrap();
    let rows = Rows::packed_with_chats(corpus, Lengths::given(50), Packing::InOrder).unwrap();
    assert_eq!([0, 1, 2].map(|row| rows.inputs_of(row).unwrap()).concat(), [0..42, 42..84, 84..105]);
}

#[test]
fn fuzz_chat_rows() {
    let parts = json!([{"type": "text", "text": "é"}]);
    let rows = [
        with_tools(),
        json!({"prompt": parts, "completion": [{"role": "assistant", "content": "a", "weight": 1}]}),
        json!({"conversations": [{"from": "function_call", "value": "{}"}], "system": "s", "chat_template_kwargs": {}}),
        chat(&["q", "<think>語</think> a", "r", "b"]),
        json!({"input_ids": [1, 2, 3], "labels": [-100, -100.0, 3]}),
    ];
    let tokenizers = [templated(REASONING), templated(MARKED), Tokenizer::Bytes];
    fuzz("chat rows", &rows.map(|row| row.to_string().into_bytes()), 1000, |_, input| {
        let accept = &mut |piece: crate::data::piece::ReadPiece| {
            if let crate::data::piece::Content::Chat(chat) = piece.content {
                let encoded = tokenizers.iter().filter_map(|tokenizer| tokenizer.encode_chat(&chat).ok());
                encoded.for_each(|chat| assert_eq!(chat.ids.len(), chat.is_target.len()));
            }
            Ok(())
        };
        super::formats::with_pieces("a.jsonl", input, accept).is_ok()
    });
}
