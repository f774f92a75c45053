use std::fs;

use serde_json::json;

use super::*;

/// The files of a sweep with two runs. Those of the first run are the ones to damage.
fn sweep_files(events: Vec<u8>) -> [(&'static str, Vec<u8>); 5] {
    let row = |step: u64| {
        let trained = json!({"step": step, "loss": 4.5, "lr": 1e-3, "grad_norm": 2, "tokens": 64, "tokens_per_s": 900,
                             "layer_grad_norms": [0.5, 3]});
        let evaluated = json!({"step": step, "valid_loss": step, "valid_losses": {"a": 3}, "valid_accuracy": 0.5,
                               "valid_accuracies": {"recall-4": 1, "recall-16": 0.25}});
        format!("{trained}\n{evaluated}\n")
    };
    let run = |folder, seed| json!({"folder": folder, "group": "lr=1", "seed": seed, "status": "done"});
    [
        ("a/metrics.jsonl", (1..4).map(row).collect::<String>().into_bytes()),
        ("a/status.json", br#"{"state": "diverged", "steps": 3, "parameters": 1000, "error": "why"}"#.to_vec()),
        ("a/config.toml", include_bytes!("../../tests/format-1/checkpoint/config.toml").to_vec()),
        ("sweep.json", json!({"runs": [run("a", 1), run("b", 2)]}).to_string().into_bytes()),
        ("a/tensorboard/events.out.tfevents.1.train-hybrid", events),
    ]
}

/// Whatever a run folder holds is refused, or is drawn in every form.
#[test]
fn fuzz_run_folders() {
    let sweep = tempfile::tempdir().unwrap();
    let (run, other) = (sweep.path().join("a"), sweep.path().join("b"));
    EventFile::create(&other).unwrap();
    let written = fs::read_dir(other.join("tensorboard")).unwrap().next().unwrap().unwrap();
    let files = sweep_files(fs::read(written.path()).unwrap());
    for (name, content) in &files[..3] {
        fs::write(other.join(name.strip_prefix("a/").unwrap()), content).unwrap();
    }
    crate::fuzz::fuzz("run folders", &files.clone().map(|(_, content)| content), 500, |sample, input| {
        let _ = fs::remove_dir_all(&run);
        fs::create_dir_all(run.join("tensorboard")).unwrap();
        for (index, (name, content)) in files.iter().enumerate() {
            fs::write(sweep.path().join(name), if index == sample { input } else { content }).unwrap();
        }
        EventFile::create(&run).unwrap();
        let Ok(comparison) = Comparison::open(&[sweep.path().to_owned()]) else { return false };
        let _ = (comparison.to_string(), comparison.to_json());
        let Ok(RunRecord { history, .. }) = RunRecord::open(&run) else { return false };
        let own = charts(&history).into_iter().chain(comparison.plots()).map(|(_, plot)| plot.to_svg());
        for svg in own.chain(charts::layer_gradients(&history).map(|map| map.to_svg())) {
            assert!(svg.trim_end().ends_with("</svg>"));
        }
        comparison.to_html(false).contains("<table")
    });
}
