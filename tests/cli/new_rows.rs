//! Runs of the first release, of whose unchanged files a fix has since made other rows.

use std::fs;

use crate::sandbox::{Sandbox, assert_says};

/// A copy of `tests/format-1/new-rows`, which has the runs `long` and `padded` and their data.
fn stored_runs() -> Sandbox {
    Sandbox::copy_of("tests/format-1/new-rows")
}

/// Changes a token of the file `name`, in a copy.
fn edited(sandbox: &Sandbox, name: &str) -> &'static str {
    sandbox.write("edited.jsonl", String::from_utf8(sandbox.read(name)).unwrap().replacen('1', "2", 1));
    "--set data.train=edited.jsonl"
}

/// The run has done 9 of its 20 steps, 4 epochs of 10 rows. Now that two chats lose their end, an epoch has 6.
#[test]
fn a_run_that_split_its_chats_resumes_in_the_new_rows_and_says_so_once() {
    let sandbox = stored_runs();
    let resume = "--config rows.toml --out long --resume";
    sandbox.assert_refused(&format!("{resume} {}", edited(&sandbox, "long.jsonl")), "the training data was");

    let first = sandbox.run(&format!("{resume} --stop-after 10")).stderr;
    assert_says(&first, "a fix has changed the rows of this run: a chat longer than a row");
    let second = sandbox.run(resume);
    assert!(!(first + &second.stderr).contains("is now") && !second.stderr.contains("a fix"), "{}", second.stderr);
    assert_says(&second.stdout, "step 16 of 16");
}

/// The run has done 9 of its 12 steps, 4 epochs of 6 rows. Without the padding, an epoch has 3.
#[test]
fn a_run_that_trained_on_padding_resumes_without_it_and_is_then_held_to_its_new_tokens() {
    let sandbox = stored_runs();
    let resume = "--config rows.toml --out padded --resume";
    sandbox.assert_refused(resume, "the training data was");
    let first = sandbox.run(&format!("{resume} --set data.train=padded.jsonl --stop-after 10")).stderr;
    assert_says(&first, "padded.jsonl has masks, flags or other fields that were passed over");
    sandbox.assert_refused(&format!("{resume} {}", edited(&sandbox, "padded.jsonl")), "the training data was");
    assert_says(&sandbox.run(&format!("{resume} --set data.train=padded.jsonl")).stdout, "step 11 of 11");
}

#[test]
fn a_run_that_trained_on_a_test_split_resumes_without_it() {
    let sandbox = stored_runs();
    let rows = String::from_utf8(sandbox.read("long.jsonl")).unwrap();
    let (test, train) = rows.split_once('\n').unwrap();
    fs::create_dir(sandbox.path("splits")).unwrap();
    sandbox.write("splits/train.jsonl", train);
    let resume = "--config rows.toml --out long --resume --set data.train=splits";
    sandbox.assert_refused(resume, "the training data was");
    sandbox.write("splits/test.jsonl", test);
    assert_says(&sandbox.run(resume).stderr, "test.jsonl is no longer trained on");
}
