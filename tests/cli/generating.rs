//! `generate --data`, `eval --generate`, `[answers]`, `chat` and `bench generate`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_close, assert_says, expect_status};

/// Each answer follows from the last letter of its question.
const LEARNT: [(&str, &str); 3] = [("a", "is 1"), ("b", "so 22"), ("c", "3, 40")];
const TEMPLATE: &str = "{% for m in messages %}{{ m.content }}{{ ';' if m.role == 'assistant' }}{% endfor %}";

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn parsed(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn column(rows: &[Value], field: &str) -> Value {
    rows.iter().map(|row| row[field].clone()).collect()
}

fn pair(prompt: &str, completion: &str) -> Value {
    json!({"prompt": prompt, "completion": completion})
}

/// With the run `run`, which has learnt its answers and judged those of `valid.jsonl` on the way.
fn tuned() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("chat.jinja", TEMPLATE);
    let message = |role, content| json!({"role": role, "content": content});
    let turn = |(prompt, answer): (&'static str, &'static str)| [message("user", prompt), message("assistant", answer)];
    let chats = LEARNT
        .into_iter()
        .flat_map(|first| LEARNT.map(|second| json!({"messages": ([turn(first), turn(second)].concat())})));
    sandbox.write("train.jsonl", lines(chats));
    // One has other words, and one another number.
    sandbox.write("valid.jsonl", lines([pair("a", "is 1"), pair("b", "it is 22.0"), pair("c", "3, 41")]));
    let settings = "data.chat_template=chat.jinja train.steps=60 train.eval_every=30 train.save_every=0 optimizer.lr=2e-2 \
                    answers.match=number answers.max_tokens=8";
    sandbox.train("run", &String::from_iter(settings.split_whitespace().map(|setting| format!(" --set {setting}"))));
    sandbox
}

/// They share one run, since training takes most of the time.
#[test]
fn a_tuned_model_answers_files_is_judged_and_chats() {
    let sandbox = tuned();
    answers_rows_of_each_form(&sandbox);
    samples_in_order_with_seeds_that_repeat_them(&sandbox);
    is_judged(&sandbox);
    is_never_given_the_answer(&sandbox);
    was_judged_in_training(&sandbox);
    chats(&sandbox);
    refuses_bad_input(&sandbox);
}

fn answers_rows_of_each_form(sandbox: &Sandbox) {
    let chat = |turns: &[&str]| {
        let roles = ["user", "assistant"].into_iter().cycle();
        json!({"messages": Vec::from_iter(roles.zip(turns).map(|(role, text)| json!({"role": role, "content": text})))})
    };
    let rows = [
        json!({"prompt": "a"}),
        pair("b", "left out"),
        chat(&["a", "is 1", "c", "left out"]),
        chat(&["b"]),
        json!({"instruction": "c", "output": null}),
        json!({"text": "ai"}),
        json!({"input_ids": [98, 115, 7], "labels": [-100, -100, 7]}),
    ];
    sandbox.write("rows.jsonl", lines(rows));
    let rows = parsed(&sandbox.run("generate run --data rows.jsonl --temperature 0 --batch 3 --stop ;").stdout);
    assert_eq!(column(&rows, "completion"), json!(["is 1", "so 22", "3, 40", "so 22", "3, 40", "s 1", "o 22"]));
    assert_eq!(column(&rows[4..], "stopped_by"), json!(["end_token", "stop_text", "stop_text"]));
    assert_eq!(rows[2]["prompt"], chat(&["a", "is 1", "c"])["messages"]);
    assert!(rows[2]["source"].as_str().unwrap().ends_with("rows.jsonl:3"), "{}", rows[2]);
    assert_eq!((&rows[6]["prompt"], &rows[6]["completion_ids"]), (&json!([98, 115]), &json!(b"o 22;")));

    sandbox.write("rows.csv", "question,note\nb,x\na,y\nc,z\n");
    let flags = "--data rows.csv --prompt-field question --limit 2 --temperature 0";
    let rows = parsed(&sandbox.run(&format!("generate run {flags} --max-tokens 3")).stdout);
    assert_eq!((column(&rows, "completion"), &rows[0]["stopped_by"]), (json!(["so ", "is "]), &json!("max_tokens")));
    assert_eq!(sandbox.run("generate run --chat --prompt c --temperature 0 --stop 40").stdout, "3, \n");
}

fn samples_in_order_with_seeds_that_repeat_them(sandbox: &Sandbox) {
    let flags = "--temperature 4 --max-tokens 6 --top-k 9";
    let printed = sandbox.run(&format!("generate run --data valid.jsonl --samples 2 {flags}")).stdout;
    let rows = parsed(&printed);
    assert_eq!([column(&rows, "row"), column(&rows, "sample")], [json!([0, 0, 1, 1, 2, 2]), json!([0, 1, 0, 1, 0, 1])]);
    assert!(rows.chunks(2).any(|samples| samples[0]["completion"] != samples[1]["completion"]));
    assert_eq!(sandbox.run(&format!("generate run --data valid.jsonl --samples 2 --batch 1 {flags}")).stdout, printed);
    let alone = sandbox.run(&format!("generate run --chat --prompt b --seed {} {flags}", rows[3]["seed"])).stdout;
    assert_eq!(alone, format!("{}\n", rows[3]["completion"].as_str().unwrap()));
}

fn is_judged(sandbox: &Sandbox) {
    let scores = |flags: &str| sandbox.json(&format!("eval run --data valid.jsonl --generate {flags}"));
    assert_eq!([&scores("")["right"], &scores(r"--pattern (\d)\d*$")["right"]], [1, 2]);
    let by_number = scores("--match number --wrong wrong.jsonl");
    assert_eq!([&by_number["right"], &by_number["answers"], &by_number["cut_off"]], [2, 3, 0]);
    assert_close(by_number["interval"][0].as_f64().unwrap(), 0.2077, 1e-4);
    let wrong = parsed(&String::from_utf8(sandbox.read("wrong.jsonl")).unwrap());
    let fields = ["expected", "found", "answer", "generated"].map(|field| column(&wrong, field));
    assert_eq!(fields, ["41", "40", "3, 41", "3, 40"].map(|text| json!([text])));

    let printed = sandbox.run("eval run --data valid.jsonl --generate --max-tokens 4 --samples 2 --temperature 0.01");
    assert_says(&printed.stdout, "right     2 of 6");
    assert_says(&printed.stderr, "6 answers reached --max-tokens");
}

fn is_never_given_the_answer(sandbox: &Sandbox) {
    let rows = [
        json!({"instruction": "a", "output": "no", "text": "ano"}),
        json!({"prompt": "c", "completion": "no", "label": false}),
        json!({"input_ids": [98, 110, 10, 256], "labels": [-100, 110, -100, 256]}),
        json!({"prompt": "c", "completion": "no"}),
    ];
    sandbox.write("leaks.jsonl", lines(rows));
    let printed = sandbox.run("generate run --data leaks.jsonl --max-tokens 1 --limit 2");
    assert_eq!(column(&parsed(&printed.stdout), "prompt"), json!([[{"role": "user", "content": "a"}], [98]]));
    assert_says(&printed.stderr, "skipped 1 row");
    let echoed = sandbox.run("generate run --prompt a\u{fffd} --max-tokens 1 --temperature 0").stdout;
    assert_eq!(echoed.matches('\u{fffd}').count(), 1, "{echoed}");
}

fn was_judged_in_training(sandbox: &Sandbox) {
    let accuracies = sandbox.column("run", "answer_accuracy");
    assert_eq!((accuracies.len(), accuracies[1]), (2, 2.0 / 3.0));
    assert_close(sandbox.column("run", "answer_accuracy_low")[1], 0.2077, 1e-4);
    assert_says(&String::from_utf8(sandbox.read("run/report.html")).unwrap(), "Right answers, with their 95% interval");
    assert_says(&sandbox.run("compare run").stdout, "66.7%");
}

fn chats(sandbox: &Sandbox) {
    let mut command = sandbox.command("chat run --temperature 0");
    let mut chat = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    chat.stdin.take().unwrap().write_all(b"a\r\n\nc\n/clear\nb\n/exit\na\n").unwrap();
    assert_eq!(expect_status(chat.wait_with_output().unwrap(), 0).stdout, "is 1\n3, 40\nso 22\n");
}

fn refuses_bad_input(sandbox: &Sandbox) {
    sandbox.write("bare.jsonl", lines([json!({"prompt": "a"})]));
    sandbox.write("words.jsonl", lines([pair("a", "1"), pair("b", "none")]));
    sandbox.write("ids.jsonl", lines([json!({"input_ids": [1]}), json!({"input_ids": [999]})]));
    for (arguments, phrase) in [
        ("generate run --data ids.jsonl", "ids.jsonl:2: token id 999"),
        ("generate run --data bare.jsonl --prompt a", "cannot be used with"),
        ("eval run --data bare.jsonl --generate", "no row has an answer"),
        ("eval run --data words.jsonl --generate --match number", "words.jsonl:2: the row's answer holds no number"),
        ("eval run --data valid.jsonl --generate --pattern (", "no regular expression"),
        ("eval run --data valid.jsonl --generate --wrong ./valid.jsonl", "it is the data"),
        ("eval run --data valid.jsonl --generate --wrong missing/wrong.jsonl", "cannot write"),
        ("eval run --data valid.jsonl --temperature 1", "--generate"),
        ("--config tiny.toml --out other --set data.seq_len=64 --set answers.set=math", "`answers.set`"),
    ] {
        sandbox.assert_refused(arguments, phrase);
    }
    assert!(!sandbox.path("other").exists());
}

#[test]
fn judging_answers_changes_nothing_in_a_run_with_adapters() {
    let sandbox = Sandbox::new();
    sandbox.write("valid.jsonl", lines([pair("a", "1"), pair("b", "2")]));
    let flags =
        "--set train.steps=3 --set train.eval_every=1 --set data.seq_len=32 --set lora.rank=2 --set lora.dropout=0.5";
    sandbox.train("plain", flags);
    sandbox.train("judged", &format!("{flags} --set answers.max_tokens=3"));
    assert_eq!(sandbox.column("judged", "answer_accuracy").len(), 3);
    assert_eq!(sandbox.column("judged", "loss"), sandbox.column("plain", "loss"));
}

#[test]
fn under_dpo_only_the_better_answer_is_judged_by() {
    let sandbox = Sandbox::new();
    // The worse answer has no number, for which it would be refused.
    let rows = lines(["a", "b", "c"].map(|prompt| json!({"prompt": prompt, "chosen": "1", "rejected": "no"})));
    ["train.jsonl", "valid.jsonl"].iter().for_each(|name| sandbox.write(name, &rows));
    let flags =
        "--set data.seq_len=32 --set train.steps=1 --set dpo.beta=0.1 --set answers={match='number',max_tokens=1}";
    sandbox.train("run", flags);
    assert_eq!(sandbox.column("run", "answers_cut_off").last(), Some(&3.0));
}

#[test]
fn bench_generate_gives_both_speeds() {
    let report = Sandbox::new().json("bench generate --config tiny.toml --batch 2 --tokens 4");
    assert_eq!([&report["batch"], &report["prompt_tokens"]], [2, 512]);
    assert!(["tokens_per_s", "prompt_tokens_per_s"].iter().all(|key| report[key].as_f64().unwrap() > 0.0), "{report}");
}

#[test]
fn a_system_message_opens_the_chats_that_have_none() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--stop-after 0");
    let message = |role, content| json!({"role": role, "content": content});
    let own = json!([message("system", "Own"), message("user", "b")]);
    sandbox.write("chats.jsonl", lines([pair("a", "1"), json!({"messages": own})]));
    let opened = json!([message("system", "Brief"), message("user", "a")]);
    let rows = parsed(&sandbox.run("generate run --data chats.jsonl --system Brief --max-tokens 1").stdout);
    assert_eq!(column(&rows, "prompt"), json!([opened, own]));
    sandbox.run("eval run --data chats.jsonl --generate --system Brief --max-tokens 1 --wrong wrong.jsonl");
    let wrong = parsed(&String::from_utf8(sandbox.read("wrong.jsonl")).unwrap());
    assert_eq!([&wrong[0]["prompt"], &wrong[0]["answer"]], [&opened, &json!("1")]);
    sandbox.assert_refused("generate run --data valid.jsonl --system Brief", "valid.jsonl:1: the prompt is no chat");
    sandbox.assert_refused("generate run --prompt a --system Brief", "--chat");
}

#[test]
fn an_error_in_the_data_names_the_flags_that_would_read_it() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--stop-after 0");
    sandbox.write("sums.jsonl", lines([json!({"question": "a", "answer": "1"})]));
    sandbox.assert_refused("eval run --data sums.jsonl --generate", "`--prompt-field` and `--completion-field`");
    sandbox
        .run("eval run --data sums.jsonl --generate --prompt-field question --completion-field answer --max-tokens 1");
}

#[test]
#[cfg(target_os = "linux")]
fn weights_that_cannot_fit_are_refused_before_any_is_made() {
    let huge = "--set model={width=65536,repeat=200} --set layer.gdn.mlp.hidden=65536";
    Sandbox::new().assert_refused(&format!("bench generate --config tiny.toml {huge}"), "the model's weights take");
}
