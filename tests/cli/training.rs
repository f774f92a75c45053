//! What a run does, and what it leaves in its folder.

use crate::sandbox::{Sandbox, TRAIN_TARGETS, assert_close, assert_says};

#[test]
fn a_run_records_each_step_and_evaluates_and_saves_the_last() {
    let sandbox = Sandbox::new();
    let printed = sandbox.run("--config tiny.toml");
    assert_says(&printed.stdout, "runs/tiny-1: step 10 of 10");
    assert_says(&printed.stderr, "tokens/s");
    assert!(!printed.stderr.contains(['\r', '\u{1b}']), "plain lines when not on a terminal");

    let run = "runs/tiny-1";
    assert_eq!(sandbox.column(run, "step"), [1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 10, 10].map(f64::from));
    assert_eq!(sandbox.checkpoints(run), ["step-10", "step-4", "step-8"]);
    let losses = sandbox.column(run, "loss");
    assert_close(losses[0], 257f64.ln(), 0.1);
    assert!(losses[9] < losses[0] - 0.5);
    assert_close(sandbox.column(run, "lr")[9], 1e-3, 1e-12);
    let first = &sandbox.metrics(run)[0];
    let layer_norms: Vec<f64> = serde_json::from_value(first["layer_grad_norms"].clone()).unwrap();
    assert!(
        layer_norms.len() == 2
            && layer_norms.iter().all(|&norm| norm > 0.0 && norm < first["grad_norm"].as_f64().unwrap())
    );

    sandbox.run("--config runs/tiny-1/config.toml --out again");
    sandbox.assert_same_run(run, "again", 10);
    assert_says(&sandbox.run("--config tiny.toml --set seed=2").stdout, "runs/tiny-2");
    assert_ne!(sandbox.column("runs/tiny-2", "loss"), losses);
}

#[test]
fn the_length_may_be_in_epochs_or_tokens() {
    let sandbox = Sandbox::new();
    sandbox.train("epochs", "--set train.epochs=2");
    assert_eq!(sandbox.column("epochs", "tokens")[6..], [2.0 * TRAIN_TARGETS as f64]);
    sandbox.train("epochs", "--set train.epochs=3 --resume");
    assert_eq!(sandbox.column("epochs", "tokens")[10..], [3.0 * TRAIN_TARGETS as f64]);
    sandbox.train("tokens", "--set train.tokens=129");
    assert_eq!(sandbox.column("tokens", "loss").len(), 3);
}

#[test]
fn the_way_of_computing_changes_the_losses_only_by_rounding() {
    let sandbox = Sandbox::new();
    // Rows with 1 and with 100 targets: a mean of the micro-batches' means would be far off.
    sandbox.write("uneven.jsonl", format!("{{\"text\": \"a\"}}\n{{\"text\": \"{}\"}}", "bcde".repeat(25)));
    let uneven = "--set data={train='uneven.jsonl',pack=false,seq_len=100} --set train={batch_size=2,steps=4}";
    sandbox.train("whole", uneven);
    assert_eq!(sandbox.column("whole", "targets"), [101.0; 4]);
    for setting in ["micro_batch_size=1", "recompute=true", "kernels=candle"] {
        sandbox.train(setting, &format!("{uneven} --set train.{setting}"));
        for field in ["loss", "grad_norm", "valid_loss"] {
            let pairs = sandbox.column(setting, field).into_iter().zip(sandbox.column("whole", field));
            pairs.for_each(|(actual, expected)| assert_close(actual, expected, 1e-4));
        }
    }
}

#[test]
fn truncated_documents_are_counted() {
    let printed = Sandbox::new().train("run", "--set data.pack=false --set train.steps=1");
    assert_says(&printed.stderr, "10 of 10 documents are longer than `data.seq_len` = 16");
    assert_says(&printed.stderr, "drops 40 of 200 targets");
}

#[test]
fn each_named_validation_set_has_the_loss_that_eval_gives() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--set data.valid={seen='train.jsonl',new='valid.jsonl'}");
    let last = sandbox.metrics("run").pop().unwrap();
    for (recorded, files) in [
        (&last["valid_losses"]["seen"], "train.jsonl"),
        (&last["valid_losses"]["new"], "valid.jsonl"),
        (&last["valid_loss"], "*.jsonl"),
    ] {
        let measured = sandbox.json(&format!("eval run --device cpu --data {files}"));
        assert_close(recorded.as_f64().unwrap(), measured["loss"].as_f64().unwrap(), 1e-5);
    }
}

#[test]
fn old_checkpoints_are_pruned_and_milestones_stay_for_good() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--set train={save_every=2,keep_checkpoints=2,milestones=[3]} --stop-after 8");
    assert_eq!(sandbox.checkpoints("run"), ["step-3", "step-6", "step-8"]);
    sandbox.train("run", "--set train.keep_checkpoints=1 --resume");
    assert_eq!(sandbox.checkpoints("run"), ["step-10", "step-3"]);
}

#[test]
fn patterns_freeze_parameters_and_scale_their_rate() {
    let sandbox = Sandbox::new();
    sandbox.train("start", "--stop-after 0");
    let patterns = "--set train.freeze=layers.1 --set optimizer.lr_factors={'*'=0.5,embedding=0,norm=2}";
    sandbox.train("run", &format!("{patterns} --set optimizer={{schedule='constant',warmup_steps=0}} --stop-after 1"));
    let (before, after) = (sandbox.weights("start/checkpoints/step-0"), sandbox.weights("run/checkpoints/step-1"));
    for (name, values) in &before {
        let moved = values.iter().zip(&after[name]).map(|(old, new)| f64::from(new - old).abs()).fold(0.0, f64::max);
        // AdamW's first step moves a weight by its rate, whatever the size of the gradient.
        match name.as_str() {
            "norm" => assert_close(moved, 2e-2, 1e-4),
            "layers.0.mlp.down" => assert_close(moved, 5e-3, 1e-4),
            _ => assert_eq!(moved == 0.0, name == "embedding" || name.starts_with("layers.1."), "{name}"),
        }
    }
}

#[test]
fn a_warm_start_takes_the_shape_and_the_weights_and_outlives_its_source() {
    let sandbox = Sandbox::new();
    sandbox.train("base", "");
    sandbox.run("export base --to exported");
    sandbox
        .write("warm.toml", "model.from = 'exported'\ndata.train = 'train.jsonl'\ndata.seq_len = 8\ntrain.steps = 2");
    sandbox.run("--config warm.toml --out warm --stop-after 0");
    assert_eq!(sandbox.weights("warm/checkpoints/step-0"), sandbox.weights("base/checkpoints/step-10"));
    sandbox.assert_refused(
        "--config warm.toml --out warm --resume --set model.from=base/checkpoints/step-4",
        "did not start from",
    );
    std::fs::remove_dir_all(sandbox.path("exported")).unwrap();
    sandbox.run("--config warm.toml --out warm --resume");

    let narrowed = sandbox.train("narrowed", "--set model.from=base --set layer.attn.mixer.window=4 --stop-after 0");
    assert_says(&narrowed.stderr, "`layer.attn.mixer.window` was not set and is now 4");
    sandbox.assert_refused(
        "--config tiny.toml --set model.from=base --set model.width=32",
        "`model.width` was 16 and is now 32",
    );
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--stop-after 4");
    let diverging = "--config tiny.toml --out run --resume --set optimizer.lr=1e38 --set train.keep_checkpoints=1";
    let printed = sandbox.run_to_status(diverging, 1);
    let failed_step = sandbox.column("run", "loss").len() + 1;
    assert_says(&printed.stderr, "not finite");
    assert_says(&printed.stderr, &format!("at step {failed_step}; the last checkpoint is run/checkpoints/step-4"));

    sandbox.train("run", "--resume");
    sandbox.train("unbroken", "");
    sandbox.assert_same_run("run", "unbroken", 10);
}

fn residual_mix_of(sandbox: &Sandbox, run: &str) -> f64 {
    let config: toml::Table = toml::from_slice(&sandbox.read(&format!("{run}/config.toml"))).unwrap();
    config["model"]["residual_mix"].as_float().unwrap()
}

#[test]
fn the_residual_mix_follows_the_depth_but_saved_weights_keep_their_own() {
    let sandbox = Sandbox::new();
    let deep = "--set model.depth_scale=residual --set model.repeat=4";
    sandbox.train("default", &format!("{deep} --stop-after 1"));
    assert_eq!(residual_mix_of(&sandbox, "default"), 1.0 / 16.0);

    sandbox.train("unbroken", &format!("{deep} --set model.residual_mix=0.2"));
    sandbox.train("run", &format!("{deep} --set model.residual_mix=0.2 --stop-after 5"));
    sandbox.train("run", &format!("{deep} --resume"));
    sandbox.assert_same_run("run", "unbroken", 10);
    sandbox.train("tuned", &format!("{deep} --set model.from=run --stop-after 1"));
    assert_eq!(residual_mix_of(&sandbox, "tuned"), 0.2);

    let forgetful = sandbox.train("forgetful", &format!("{deep} --set model.residual_mix=0.5 --stop-after 1"));
    assert_says(&forgetful.stderr, "8 layers keep only 3.9e-3 of their input");
}

#[test]
fn a_sweep_that_branches_keeps_the_checkpoints_mix_also_once_that_is_gone() {
    let sandbox = Sandbox::new();
    let deep = "--set model.depth_scale=residual --set model.repeat=4";
    sandbox.train("run", &format!("{deep} --set model.residual_mix=0.2 --stop-after 8"));
    let branch = "--set train.branch_from=run/checkpoints/step-8";
    let sweep = format!("sweep --config tiny.toml --out out --set sweep.seeds=[1] {deep} {branch}");
    sandbox.run(&sweep);
    assert_eq!(residual_mix_of(&sandbox, "out/seed=1"), 0.2);
    std::fs::remove_dir_all(sandbox.path("run")).unwrap();
    assert_says(&sandbox.run(&sweep).stderr, "0 of 1 runs to train");
}

#[test]
fn a_mix_that_is_not_used_is_not_written_and_so_cannot_take_effect_later() {
    let sandbox = Sandbox::new();
    sandbox.train("plain", "--set model.repeat=4 --stop-after 1");
    for file in ["plain/config.toml", "plain/checkpoints/step-1/config.toml"] {
        assert!(!String::from_utf8(sandbox.read(file)).unwrap().contains("residual_mix"), "{file}");
    }
    sandbox.run("--config plain/config.toml --out mixed --set model.depth_scale=residual --stop-after 1");
    assert_eq!(residual_mix_of(&sandbox, "mixed"), 1.0 / 16.0);

    // One that the user gave stays, or the resume would find it changed.
    for stop in [1, 2] {
        sandbox.train("given", &format!("--set model.residual_mix=0.5 --resume --stop-after {stop}"));
    }
}
