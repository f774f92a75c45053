//! `sweep`: its runs, its resumes and its refusals.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::sandbox::{Sandbox, assert_says, repository, snapshot};

const SWEEP: &str = "sweep --config grid.toml --out out";

fn with_sweep(table: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("grid.toml", format!("extends = 'tiny.toml'\n[sweep]\n{table}"));
    sandbox
}

/// Each run's folder and status.
fn statuses(sandbox: &Sandbox) -> Vec<String> {
    let index: Value = serde_json::from_slice(&sandbox.read("out/sweep.json")).unwrap();
    let line = |run: &Value| format!("{} {}", run["folder"].as_str().unwrap(), run["status"].as_str().unwrap());
    index["runs"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn each_run_equals_the_same_run_on_its_own_and_is_trained_once() {
    let sandbox = with_sweep(
        "seeds = [3]\ngrid.optimizer.lr = [1e-2, 2e-2]\nvariants.mixed = {}\n\
         [sweep.variants.pure]\nmodel.layers = ['gdn']\n'train.epochs' = 1",
    );
    sandbox.run(&format!("{SWEEP} --dry-run"));
    assert!(!sandbox.path("out").exists());
    assert_eq!(sandbox.run(&format!("{SWEEP} --jobs 2")).stdout, sandbox.run("compare out").stdout);
    let groups =
        ["mixed,optimizer.lr=0.01", "mixed,optimizer.lr=0.02", "pure,optimizer.lr=0.01", "pure,optimizer.lr=0.02"];
    assert_eq!(statuses(&sandbox), groups.map(|group| format!("{group},seed=3 done")));
    sandbox.train("alone", "--set seed=3 --set optimizer.lr=0.02 --set model.layers=['gdn'] --set train.epochs=1");
    sandbox.assert_same_run("alone", "out/pure,optimizer.lr=0.02,seed=3", 4);

    let kept = sandbox.path("out/mixed,optimizer.lr=0.01,seed=3");
    let before = snapshot(&kept);
    fs::remove_dir_all(sandbox.path("out/pure,optimizer.lr=0.01,seed=3")).unwrap();
    let printed = sandbox.run(&format!("{SWEEP} --set sweep.grid.optimizer.lr=[0.01,0.03] --device auto"));
    assert_says(&printed.stderr, "3 of 4 runs to train");
    sandbox.assert_refused(&format!("{SWEEP} --set train.steps=20"), "`train.steps` was 10 and is now 20");
    assert!(before == snapshot(&kept));
}

#[test]
fn only_runs_of_one_experiment_are_averaged_and_none_is_forgotten() {
    let sandbox = with_sweep("seeds = [1]");
    sandbox.run(SWEEP);
    assert_says(
        &sandbox.run(&format!("{SWEEP} --set sweep.seeds=[2] --set train.micro_batch_size=1")).stdout,
        "2 finished",
    );
    assert_eq!(statuses(&sandbox), ["seed=2 done", "seed=1 done"]);
    // Stored sweeps rely on this checksum.
    assert_says(&String::from_utf8(sandbox.read("out/sweep.json")).unwrap(), "\"data_crc32\": 886290186");

    sandbox.run("--config out/seed=2/config.toml --resume --set train.steps=12");
    let compared = sandbox.run("compare out").stdout;
    assert!(compared.contains("seed=2") && compared.contains("train.steps") && !compared.contains('±'), "{compared}");

    sandbox.write("valid.jsonl", r#"{"text": "other words"}"#);
    sandbox.assert_refused(&format!("{SWEEP} --set sweep.seeds=[1,3]"), "validation files have changed");
    assert!(!sandbox.run(&format!("{SWEEP} --set sweep.seeds=[3]")).stdout.contains('±'));
}

#[test]
fn the_page_follows_the_sweep_and_rests_when_it_is_stopped() {
    let sandbox = with_sweep("variants = { short = {}, endless = { train = { steps = 1e7, save_every = 0 } } }");
    let mut sweep = sandbox.command(SWEEP).stderr(Stdio::null()).spawn().unwrap();
    let page = || fs::read_to_string(sandbox.path("out/report.html")).unwrap_or_default();
    let deadline = Instant::now() + Duration::from_secs(60);
    while page().is_empty() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(5));
    }
    let live = page();
    assert!(sandbox.start("sh", "-c").arg(format!("kill -INT {}", sweep.id())).status().unwrap().success());
    assert_eq!(sweep.wait().unwrap().code(), Some(130));
    assert_says(&live, "http-equiv=\"refresh\"");
    assert!(page().contains("1 of 2 runs finished") && !page().contains("http-equiv=\"refresh\""));
}

#[test]
fn a_run_that_diverges_is_recorded_and_one_that_fails_is_tried_again() {
    let sandbox = with_sweep("[sweep.variants]\nwild.optimizer.lr = 1e30\nlost.train.device = 'cuda:99'\ncalm = {}");
    let printed = sandbox.run_to_status(SWEEP, 1);
    assert_says(&printed.stderr, "is not finite");
    assert_says(&printed.stderr, "1 of 3 runs failed");
    assert_eq!(statuses(&sandbox), ["wild,seed=1 diverged", "lost,seed=1 failed", "calm,seed=1 done"]);
    assert_says(&sandbox.run(&format!("{SWEEP} --device cpu")).stderr, "1 of 3 runs to train");
    assert_eq!(statuses(&sandbox), ["wild,seed=1 diverged", "lost,seed=1 done", "calm,seed=1 done"]);
}

#[test]
fn a_fault_in_any_run_is_refused_before_the_first_starts() {
    let many = format!("[{}]", Vec::from_iter((1..=101).map(|n| n.to_string())).join(","));
    for (table, phrase) in [
        ("grid.model.width = [16, 0]", "in the sweep's run `model.width=0`"),
        ("grid.'optimizer.rl' = [1]", "grid.toml:3"),
        ("grid.data.train = ['train.jsonl', 'absent.jsonl']", "absent.jsonl"),
        ("grid.train.freeze = [[], ['nothing']]", "nothing"),
        ("grid.optimizer.lr = 1e-3", "a list of the values to try"),
        ("grid.optimizer.lr = []", "is an empty list"),
        ("grid.seed = [1]", "belongs in `sweep.seeds`"),
        ("seeds = [1, 1.0]", "is in its list twice"),
        ("seed = [1]", "did you mean `seeds`?"),
        ("variants = { a = {}, A = {} }", "would share the folder"),
        ("variants.a = 1", "must be a table"),
        (&format!("seeds = {many}\ngrid.train.steps = {many}"), "more than 10000 runs"),
    ] {
        let sandbox = with_sweep(table);
        sandbox.assert_refused(SWEEP, phrase);
        assert!(!sandbox.path("out").exists());
    }
    let sandbox = with_sweep("seeds = [1, 2]");
    sandbox.assert_refused(&format!("{SWEEP} --set seed=3"), "would do nothing");
    sandbox.assert_refused("sweep --config tiny.toml", "has no [sweep] table");
    sandbox.assert_refused("--config grid.toml", "is for `train-hybrid sweep");
    sandbox.assert_refused("sweep --config grid.toml --out .", "holds no sweep");
}

#[cfg(unix)]
#[test]
fn a_signal_saves_the_runs_and_none_outlives_a_killed_sweep() {
    use std::process::Stdio;
    use std::time::{Duration, Instant};

    let wait_for = |condition: &dyn Fn() -> bool| {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    let sandbox = with_sweep("seeds = [1, 2]\n[train]\nsteps = 1e6\nsave_every = 0");
    let size = || fs::metadata(sandbox.path("out/seed=1/metrics.jsonl")).map_or(0, |file| file.len());
    let start = || {
        let (earlier, sweep) = (size(), sandbox.command(SWEEP).stderr(Stdio::null()).spawn().unwrap());
        wait_for(&|| size() > earlier + 1000);
        sweep
    };
    let stops = || String::from_utf8(sandbox.read("out/seed=1/train.log")).unwrap().matches("stopped by").count();

    let mut sweep = start();
    assert_says(&String::from_utf8_lossy(&sandbox.command(SWEEP).output().unwrap().stderr), "another run is using");
    assert!(sandbox.start("sh", "-c").arg(format!("kill -INT {}", sweep.id())).status().unwrap().success());
    assert_eq!((sweep.wait().unwrap().code(), stops()), (Some(130), 1));
    assert_eq!(statuses(&sandbox), ["seed=1 pending", "seed=2 pending"]);
    assert!(!sandbox.path("out/seed=2").exists());

    let mut sweep = start();
    sweep.kill().and_then(|()| sweep.wait()).unwrap();
    wait_for(&|| stops() == 2);
    let steps = sandbox.metrics("out/seed=1").into_iter().filter(|row| row["loss"].is_f64());
    assert!(steps.zip(1..).all(|(row, step)| row["step"] == step));
    assert_eq!(sandbox.checkpoints("out/seed=1").len(), 2);
}

#[cfg(unix)]
#[test]
fn a_sweep_that_is_started_again_at_once_waits_for_its_runs_and_resumes_them() {
    use signal_hook::consts::{SIGHUP, SIGKILL, SIGTERM};

    use crate::background::Background;

    // A step is long, so the run takes a while to stop.
    let sandbox = with_sweep("seeds = [1]\n[train]\nsteps = 1e6\nsave_every = 0\nbatch_size = 500");
    let log = || fs::read_to_string(sandbox.path("out/seed=1/train.log")).unwrap_or_default();
    let start = || Background::start(&mut sandbox.command(SWEEP));
    let mut sweep = start();
    for (starts, signal) in (1..).zip([SIGKILL, SIGTERM]) {
        sweep.wait_for(|| log().matches("plan   ").count() == starts);
        sweep.send(&[signal]);
        let mut next = start();
        next.wait_for(|| log().matches("resuming from").count() == starts);
        sweep = next;
    }
    sweep.wait_for(|| log().matches("plan   ").count() == 3);
    sweep.send(&[SIGHUP]);
    sweep.ends_with(128 + SIGHUP);
    assert_eq!(statuses(&sandbox), ["seed=1 pending"]);
    assert!(log().matches("stopped by").count() == 3 && !log().contains("error"), "{}", log());
}

#[test]
fn all_runs_write_one_day_into_their_chats() {
    let sandbox = with_sweep("seeds = [1]\n[train]\nsteps = 1\n[data]\nchat_template = 'dated.jinja'\nseq_len = 64");
    sandbox.write(
        "dated.jinja",
        "{{ strftime_now('%F') }}{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}",
    );
    sandbox.write(
        "train.jsonl",
        r#"{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}"#,
    );
    // As if the sweep had begun on that day.
    sandbox.run(&format!("{SWEEP} --set data.chat_date=2001-02-03"));
    assert_says(&sandbox.run(&format!("{SWEEP} --set sweep.seeds=[1,2]")).stdout, "2 finished");
    assert_says(&String::from_utf8(sandbox.read("out/seed=2/config.toml")).unwrap(), "2001-02-03");
    sandbox.write("valid.jsonl", r#"{"text": "other words"}"#);
    sandbox.assert_refused(SWEEP, "files have changed");
}

#[test]
fn only_its_status_makes_a_run_diverged() {
    // The run fails at its start, with a message that holds the words of a divergence.
    let sandbox = with_sweep("seeds = [1]\n[train]\nsteps = 1");
    let sweep = || sandbox.command("sweep --config grid.toml --out").arg("it is not finite").output().unwrap();
    fs::create_dir_all(sandbox.path("it is not finite/seed=1")).unwrap();
    sandbox.write("it is not finite/sweep.json", r#"{"runs": []}"#);
    sandbox.write("it is not finite/seed=1/checkpoints", "");
    assert_says(&crate::sandbox::expect_status(sweep(), 1).stderr, "failed after");
}

#[test]
fn the_shipped_sweeps_have_three_seeds_and_the_dictionarys_models_one_size() {
    let sandbox = Sandbox::new();
    let sizes = |name: &str, arguments: &str| -> Vec<f64> {
        let mut command = sandbox.command(&format!("sweep --dry-run {arguments} --config"));
        let output = command.arg(repository().join(format!("configs/sweeps/{name}.toml"))).output().unwrap();
        let table = crate::sandbox::expect_status(output, 0).stdout;
        assert_eq!(table.lines().count() - 1, 3 * table.matches("seed=3").count());
        let size = |line: &str| line.split_whitespace().nth(1).unwrap().replace(',', "").parse().unwrap();
        table.lines().skip(1).map(size).collect()
    };
    assert_eq!(["recall", "parity", "needle"].map(|name| sizes(name, "").is_empty()), [false; 3]);
    assert_eq!(sizes("gcide-experts", "--set data.train=train.jsonl").len(), 6);
    assert_eq!(sizes("gcide-deep", "--set data.train=train.jsonl").len(), 9);
    let gcide = sizes("gcide", "--set data.train=train.jsonl");
    let least = gcide.iter().copied().fold(f64::MAX, f64::min);
    assert!(gcide.len() == 15 && least > 5e6 && gcide.iter().all(|size| size / least < 1.03), "{gcide:?}");
}
