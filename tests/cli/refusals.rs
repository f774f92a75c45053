//! Bad input ends with status 2 and its cause, before anything is written.

use crate::sandbox::{Sandbox, assert_says, snapshot};

#[test]
fn bad_input_is_named_before_a_run_starts_or_an_earlier_one_is_touched() {
    let sandbox = Sandbox::new();
    sandbox.train("earlier", "--stop-after 2");
    sandbox.write("empty.txt", "");
    sandbox.write("ids.jsonl", "{\"input_ids\": [1, 2]}\n{\"input_ids\": [1, 300]}");
    let before = snapshot(&sandbox.path(""));
    for (setting, phrase) in [
        ("train.batch_sise=2", "did you mean `batch_size`?"),
        ("layer.attn.mixer={heads=4,kv_heads=3}", "does not divide `heads` = 4"),
        ("optimizer.lr=nan", "`optimizer.lr` must be a finite number"),
        ("data.train=empty.txt", "empty.txt is empty"),
        ("data.valid=absent.txt", "absent.txt does not exist"),
        ("data.train=ids.jsonl", "ids.jsonl:2: token id 300 is past the vocabulary"),
        ("data.valid_fraction=1e-4", "no target for validation"),
        ("data.tokenizer=owner/name", "cannot get owner/name: HF_HUB_OFFLINE is set"),
        ("model.from=owner/name", "cannot get owner/name: HF_HUB_OFFLINE is set"),
        ("train.freeze=layers.7", "matches no parameter"),
        ("train.freeze=*", "freezes every parameter"),
        ("optimizer.lr_factors.embeding=2", "`embedding`"),
    ] {
        for folder in ["", "--out new", "--out earlier --resume"] {
            sandbox.assert_refused(&format!("--config tiny.toml {folder} --set {setting}"), phrase);
        }
    }
    for too_large in ["model={width=1e6,vocab_size=2e8}", "layer.gdn.mlp.hidden=8e6 --set data.seq_len=1e7"] {
        sandbox.assert_refused(&format!("--config tiny.toml --set {too_large}"), "memory");
    }
    assert!(snapshot(&sandbox.path("")) == before);
    assert!(!sandbox.path("new").exists() && !sandbox.path("runs").exists());
}

#[test]
fn nothing_of_the_users_is_overwritten() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--stop-after 1");
    sandbox.write("config.toml", sandbox.read("tiny.toml"));
    sandbox.write("train.toml", "# mine");
    let before = snapshot(&sandbox.path(""));
    sandbox.assert_refused("--config tiny.toml --out run", "add --resume");
    sandbox.assert_refused("--config config.toml --out . --resume", "would overwrite");
    sandbox.assert_refused("--config tiny.toml --out train.jsonl", "is a file");
    sandbox.assert_refused("export run --to run", "not an empty folder");
    sandbox.assert_refused("init", "train.toml exists already");
    assert!(snapshot(&sandbox.path("")) == before);
}

#[test]
fn bad_arguments_are_named() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--stop-after 0");
    sandbox.write("shapeless.toml", "extends = 'run/checkpoints/step-0/config.toml'");
    for (arguments, phrase) in [
        ("", "Usage"),
        ("--resume", "--config"),
        ("--config absent.toml", "absent.toml"),
        ("--config shapeless.toml", "`data.train` is missing"),
        ("--config shapeless.toml --set data.train=train.jsonl", "`train.steps`"),
        ("--config tiny.toml --device tpu", "`cuda:N`"),
        ("eval absent --data valid.jsonl", "absent does not exist"),
        ("eval . --data valid.jsonl", "a model is a run folder"),
        ("eval run --data valid.jsonl --seq-len 0", "--seq-len"),
        ("generate run --prompt=", "the prompt is empty"),
        ("generate run --prompt a --temperature nan", "--temperature"),
        ("generate run --prompt a --top-p -1", "from 0 to 1"),
        ("generate run --ids --prompt 257", "past the model's vocabulary"),
        ("export run --to out --format peft", "has no adapter"),
    ] {
        sandbox.assert_refused(arguments, phrase);
    }
}

#[test]
fn a_readers_message_names_a_key_or_a_flag_as_it_was_given_and_quotes_the_data_as_it_is() {
    let sandbox = Sandbox::new();
    sandbox.write("odd.jsonl", r#"{"text": "words", "train": "`data.split`"}"#);
    sandbox.write("unsure.jsonl", r#"{"text": "words", "input_ids": [1, 2]}"#);
    let from_config = "prepare --config tiny.toml --set data.train=";
    for (command, ignore, choose) in [
        ("prepare --to shards --data ", "`--ignored-fields`", "`--text-field`"),
        (from_config, "`data.ignored_fields`", "`data.text_field`"),
    ] {
        sandbox.assert_refused(&format!("{command}odd.jsonl"), "`data.split`");
        sandbox.assert_refused(&format!("{command}odd.jsonl"), ignore);
        assert_says(&sandbox.run(&format!("{command}unsure.jsonl")).stderr, choose);
    }
}
