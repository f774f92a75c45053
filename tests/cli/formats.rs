//! Folders saved in every format version stay readable, and mean what they meant.

use std::fs;

use crate::sandbox::{Sandbox, assert_close, expect_status, repository};

/// A copy of `tests/format-1`, with its checkpoint inside the run folder `run`.
fn version_1() -> Sandbox {
    let sandbox = Sandbox::copy_of("tests/format-1");
    fs::create_dir_all(sandbox.path("run/checkpoints")).unwrap();
    fs::rename(sandbox.path("checkpoint"), sandbox.path("run/checkpoints/step-20")).unwrap();
    sandbox
}

#[test]
fn version_1_models_give_the_losses_they_were_saved_with() {
    let sandbox = version_1();
    for (model, loss) in [("export", 1.801281), ("run", 3.071688)] {
        let report = sandbox.json(&format!("eval {model} --data text.txt --device cpu"));
        assert_close(report["loss"].as_f64().unwrap(), loss, 1e-4);
    }
}

/// `imported/` is the export of a random `qwen3_5` model with a vision tower. transformers 5.17 gave the loss.
#[test]
fn a_version_1_import_gives_the_loss_of_its_source_and_goes_back_to_it() {
    let sandbox = version_1();
    sandbox.write("ids.jsonl", r#"{"input_ids": [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]}"#);
    sandbox.run("export imported --to back --format transformers");
    assert_eq!(sandbox.read("back/config.json"), sandbox.read("imported/source.config.json"));
    assert!(String::from_utf8_lossy(&sandbox.read("back/model.safetensors")).contains("model.visual.pos_embed.weight"));
    for model in ["imported", "back"] {
        let report = sandbox.json(&format!("eval {model} --data ids.jsonl --device cpu"));
        assert_close(report["loss"].as_f64().unwrap(), 2.702885, 1e-5);
    }
}

/// `adapter/` finds its base, `export/`, by their relative path.
#[test]
fn a_version_1_adapter_gives_the_loss_it_was_saved_with() {
    let report = version_1().json("eval adapter --data text.txt --device cpu");
    assert_close(report["loss"].as_f64().unwrap(), 1.767173, 1e-4);
}

/// These losses also hold the order of the rows and the meaning of the moments still.
#[test]
fn a_version_1_checkpoint_resumes_as_its_unbroken_run_went_on() {
    let sandbox = version_1();
    sandbox.run("--config train.toml --out run --resume");
    assert_eq!(sandbox.column("run", "step"), [21.0, 22.0, 23.0]);
    for (loss, expected) in sandbox.column("run", "loss").into_iter().zip([3.045222, 3.046623, 3.002612]) {
        assert_close(loss, expected, 1e-4);
    }
}

/// `shards/` was prepared from the checkpoint's data.
#[test]
fn version_1_shards_hold_the_tokens_of_their_text() {
    let sandbox = version_1();
    sandbox.run("--config train.toml --out run --resume --set data.train=shards");
    assert_eq!(sandbox.json("eval run --data shards"), sandbox.json("eval run --data text.txt"));
}

/// This also holds the plain chat template still, and the packing of chats.
#[test]
fn version_2_shards_hold_the_tokens_and_the_targets_of_their_rows() {
    let sandbox = Sandbox::new();
    let rows = |name: &str| {
        let path = repository().join("tests/format-2").join(name);
        let mut command = sandbox.command("preview --config tiny.toml --set data.seq_len=48 --set data.shuffle=false");
        let printed = command.arg(format!("--set=data.train={}", path.display())).output().unwrap();
        expect_status(printed, 0).stdout
    };
    let expected = "=== row 1: 11 inputs, 11 targets\nP⟦lain text.<end>⟧\n\n\
        === row 2: 45 inputs, 3 targets\nSystem:\nBe brief.\nUser:\n2+2?\nAssistant:\n⟦4<end>⟧\n\
        --- next document\nAB⟦C⟧D\n\n";
    assert_eq!([rows("shards"), rows("rows.jsonl")], [expected; 2]);
}
