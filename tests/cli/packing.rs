//! `data.packing`: its default, and the runs and sweeps that were stored before there was such a key.

use crate::sandbox::{Sandbox, assert_close, assert_says};

const RESUME: &str = "--config chats.toml --out stopped/seed=1 --resume";
const IN_ORDER: &str = "--set data.packing=in_order";

/// A copy of `tests/format-1/in-order`. Its chats make 6 rows in order, and 4 by best fit. The sweep `stopped` has done 3
/// of the 6 steps of its only run.
fn stored_sweep() -> Sandbox {
    let sandbox = Sandbox::copy_of("tests/format-1/in-order");
    // A run's configs have absolute paths.
    let data = format!("{:?}", sandbox.path("chats.jsonl").canonicalize().unwrap());
    for file in ["stopped/seed=1/input.toml", "stopped/seed=1/config.toml"] {
        sandbox.write(file, String::from_utf8(sandbox.read(file)).unwrap().replace("\"chats.jsonl\"", &data));
    }
    sandbox
}

/// The losses of steps 4 to 6 are those that the program of that time went on to.
#[track_caller]
fn assert_ends_in_the_old_rows(sandbox: &Sandbox, run: &str) {
    let losses = sandbox.column(run, "loss");
    for (&loss, expected) in losses[losses.len() - 3..].iter().zip([1.992440, 1.986175, 1.943768]) {
        assert_close(loss, expected, 1e-5);
    }
    assert_eq!(sandbox.column(run, "step").last(), Some(&6.0));
}

fn previewed_rows(sandbox: &Sandbox, arguments: &str) -> Vec<u64> {
    let preview = sandbox.json(&format!("preview --config chats.toml --rows 99 {arguments}"));
    let inputs = |row: &serde_json::Value| {
        row["pieces"].as_array().unwrap().iter().map(|piece| piece["labels"].as_array().unwrap().len() as u64 - 1).sum()
    };
    preview["rows"].as_array().unwrap().iter().map(inputs).collect()
}

#[test]
fn small_steps_pack_by_best_fit_unless_the_files_order_is_asked_for() {
    let sandbox = stored_sweep();
    assert_eq!(previewed_rows(&sandbox, "--set data.shuffle=false"), [6, 7, 6, 7, 7, 7]);
    assert_eq!(previewed_rows(&sandbox, "--set data.shuffle=false --set data.packing=best_fit"), [10; 4]);
    assert_eq!(previewed_rows(&sandbox, IN_ORDER).len(), 6);
    assert_eq!(previewed_rows(&sandbox, ""), [10; 4]);
    let rows_for = |batch_size| previewed_rows(&sandbox, &format!("--set train.batch_size={batch_size}")).len();
    assert_eq!([204, 205].map(rows_for), [4, 6]);
    sandbox.assert_refused("--config chats.toml --set data.packing=best", "did you mean `best_fit`?");
}

#[test]
fn a_resume_keeps_best_fit_and_refuses_another_packing_only_where_chats_are_packed() {
    let sandbox = stored_sweep();
    sandbox.run("--config chats.toml --out whole");
    assert_eq!(sandbox.column("whole", "tokens"), [20.0, 40.0, 60.0, 80.0]);
    sandbox.run("--config whole/config.toml --out halves --stop-after 1");
    let resume = "--config chats.toml --out halves --resume";
    sandbox.assert_refused(&format!("{resume} {IN_ORDER}"), r#"`data.packing` was "best_fit" and is now "in_order""#);
    sandbox.run(resume);
    sandbox.assert_same_run("whole", "halves", 4);

    sandbox.write("text.jsonl", r#"{"input_ids": [1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5, 6, 7]}"#);
    for (run, setting) in [("text", "train=text.jsonl"), ("unpacked", "pack=false")] {
        let command = format!("--config chats.toml --out {run} --resume --set data.{setting}");
        sandbox.run(&format!("{command} {IN_ORDER} --stop-after 1"));
        sandbox.run(&format!("{command} --set data.packing=best_fit"));
    }
}

#[test]
fn a_stored_run_goes_on_in_order_however_it_is_resumed_or_branched() {
    let sandbox = stored_sweep();
    let refusal = r#"`data.packing` was "in_order" and is now "best_fit""#;
    sandbox.assert_refused(&format!("{RESUME} --set data.packing=best_fit"), refusal);
    let branch = "--config chats.toml --out branch --set train.branch_from=stopped/seed=1";
    let own_config = "--config stopped/seed=1/config.toml --resume";
    for command in [branch, &format!("{own_config} --stop-after 4"), &format!("{RESUME} --stop-after 5"), own_config] {
        let printed = sandbox.run(command).stderr;
        assert!(!printed.contains("warning") && !printed.contains("packing"), "{printed}");
    }
    assert_ends_in_the_old_rows(&sandbox, "branch");
    assert_ends_in_the_old_rows(&sandbox, "stopped/seed=1");
    sandbox.run("--config stopped/seed=1/config.toml --out again");
    assert_ends_in_the_old_rows(&sandbox, "again");
}

#[test]
fn a_stored_sweep_trains_all_its_runs_in_order_and_a_new_one_by_best_fit() {
    let sandbox = stored_sweep();
    let sweep = |out: &str, seeds: &str| format!("sweep --config chats.toml --out {out} --set sweep.seeds={seeds}");
    let steps = |run: &str| sandbox.column(run, "step").len();
    // The stored run is left as it is, and must still count as one of the group.
    sandbox.run(&sweep("stopped", "[2]"));
    let compared = sandbox.run("compare stopped").stdout;
    assert!(["packing", "residual_mix", "seed="].iter().all(|word| !compared.contains(word)), "{compared}");
    let other = format!("{} --set data.packing=best_fit", sweep("stopped", "[1]"));
    sandbox.assert_refused(&other, r#"`data.packing` was "in_order" and is now "best_fit""#);
    assert_says(&sandbox.run(&sweep("stopped", "[1,2,3]")).stdout, "3 finished");
    assert_ends_in_the_old_rows(&sandbox, "stopped/seed=1");
    assert_eq!(["stopped/seed=2", "stopped/seed=3"].map(steps), [6, 6]);

    sandbox.run(&sweep("new", "[1]"));
    sandbox.run(&format!("{} --set data.packing=best_fit", sweep("new", "[1,2]")));
    assert_eq!(["new/seed=1", "new/seed=2"].map(steps), [4, 4]);
}

#[test]
fn a_sweep_whose_index_was_written_again_by_hand_keeps_its_packing() {
    let sandbox = stored_sweep();
    let sweep = |out: &str, seeds: &str| format!("sweep --config chats.toml --out {out} --set sweep.seeds={seeds}");
    sandbox.run(&sweep("new", "[1]"));
    for (out, steps) in [("stopped", 6), ("new", 4)] {
        sandbox.write(&format!("{out}/sweep.json"), r#"{"runs": []}"#);
        sandbox.run(&sweep(out, "[1,2]"));
        assert_eq!(sandbox.column(&format!("{out}/seed=2"), "step").len(), steps);
    }
}

#[test]
fn a_new_sweep_that_branches_from_a_stored_run_goes_on_in_order() {
    let sandbox = stored_sweep();
    sandbox.run("sweep --config chats.toml --out out --set sweep.seeds=[1] --set train.branch_from=stopped/seed=1");
    assert_ends_in_the_old_rows(&sandbox, "out/seed=1");
}
