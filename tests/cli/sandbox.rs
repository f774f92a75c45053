//! A temporary folder with a tiny config and its data, and the means to run the binary in it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

/// `train.jsonl` makes 13 rows, so step 4 crosses the end of the first epoch.
const CONFIG: &str = r#"
[model]
width = 16
layers = ["gdn", "attn"]

[layer.gdn]
mixer = { type = "gdn", heads = 2, head_dim = 8 }
mlp = { type = "swiglu", hidden = 32 }

[layer.attn]
mixer = { type = "attention", heads = 2, head_dim = 8, qk_norm = true }

[data]
train = "train.jsonl"
valid = "valid.jsonl"
seq_len = 16

[train]
steps = 10
batch_size = 4
device = "cpu"
eval_every = 4
save_every = 4

[optimizer]
lr = 1e-2
"#;

pub const BINARY: &str = env!("CARGO_BIN_EXE_train-hybrid");
pub const TRAIN_TARGETS: u64 = 200;

pub struct Sandbox {
    folder: TempDir,
}

/// What a command that has ended printed.
pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn empty() -> Self {
        Self { folder: tempfile::tempdir().unwrap() }
    }

    pub fn new() -> Self {
        let sandbox = Self::empty();
        sandbox.write("tiny.toml", CONFIG);
        let row = |n: u32| format!("{}\n", json!({"text": format!("{n} and {n} makes {:02} now", 2 * n)}));
        sandbox.write("train.jsonl", (0..10).map(row).collect::<String>());
        sandbox.write("valid.jsonl", row(11) + "{\"text\": \"1 and\"}");
        sandbox
    }

    /// With a copy of all that is in this folder of the repository.
    pub fn copy_of(folder: &str) -> Self {
        let (sandbox, samples) = (Self::empty(), repository().join(folder));
        for (path, bytes) in snapshot(&samples) {
            let copy = sandbox.folder.path().join(path.strip_prefix(&samples).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::write(copy, bytes)).unwrap();
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    /// The binary with these arguments, which are separated by spaces.
    pub fn command(&self, arguments: &str) -> Command {
        self.start(BINARY, arguments)
    }

    /// Any program, in this folder and with its cache in it.
    pub fn start(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.folder.path());
        command.env("TRAIN_HYBRID_CACHE", self.path("cache"));
        // No test reaches the hub, or the user's copies from it.
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.path("hub")).env("HF_HOME", self.path("hf"));
        command
    }

    /// Flips a bit of the byte at this share of a file's length.
    pub fn flip_bit(&self, name: &str, share: f64) {
        let mut bytes = self.read(name);
        let at = (bytes.len() as f64 * share) as usize;
        bytes[at] ^= 1;
        self.write(name, bytes);
    }

    #[track_caller]
    pub fn run_to_status(&self, arguments: &str, status: i32) -> Printed {
        expect_status(self.command(arguments).output().unwrap(), status)
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Printed {
        self.run_to_status(arguments, 0)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json")).stdout).unwrap()
    }

    /// Trains the tiny config into the folder `out`.
    #[track_caller]
    pub fn train(&self, out: &str, arguments: &str) -> Printed {
        self.run(&format!("--config tiny.toml --out {out} {arguments}"))
    }

    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, phrase: &str) {
        assert_says(&self.run_to_status(arguments, 2).stderr, phrase);
    }

    /// A run's rows, without the figures that depend on the clock.
    pub fn metrics(&self, run: &str) -> Vec<Value> {
        let parse = |line: &str| {
            let mut row: Value = serde_json::from_str(line).unwrap();
            row.as_object_mut().unwrap().retain(|field, _| !["tokens_per_s", "share_of_peak"].contains(&&**field));
            row
        };
        String::from_utf8(self.read(&format!("{run}/metrics.jsonl"))).unwrap().lines().map(parse).collect()
    }

    /// One field of every row that has it.
    pub fn column(&self, run: &str, field: &str) -> Vec<f64> {
        self.metrics(run).iter().filter_map(|row| row[field].as_f64()).collect()
    }

    /// The sorted names in a run's `checkpoints/`, hidden ones too.
    pub fn checkpoints(&self, run: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(run).join("checkpoints")).into_iter().flatten();
        let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Each tensor of a saved folder's weights.
    pub fn weights(&self, folder: &str) -> BTreeMap<String, Vec<f32>> {
        let bytes = self.read(&format!("{folder}/model.safetensors"));
        let values = |bytes: &[u8]| bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        file.iter().map(|(name, view)| (name.to_owned(), values(view.data()))).collect()
    }

    /// Both runs have these `fields`, and they differ only by rounding.
    #[track_caller]
    pub fn assert_close_runs(&self, run: &str, reference: &str, fields: &[&str]) {
        for field in fields {
            let [found, expected] = [run, reference].map(|run| self.column(run, field));
            let is_close = found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-4);
            assert!(is_close && found.len() == expected.len() && !found.is_empty(), "{field}: {found:?} {expected:?}");
        }
    }

    /// Both runs have the same rows of metrics, and the same bits in their weights and moments at `step`.
    #[track_caller]
    pub fn assert_same_run(&self, first: &str, second: &str, step: u64) {
        assert_eq!(self.metrics(first), self.metrics(second));
        for file in ["model", "optimizer"] {
            let bytes = |run: &str| self.read(&format!("{run}/checkpoints/step-{step}/{file}.safetensors"));
            assert!(bytes(first) == bytes(second), "{file}.safetensors differs between {first} and {second}");
        }
    }
}

#[track_caller]
pub fn expect_status(output: Output, status: i32) -> Printed {
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    Printed { stdout: String::from_utf8(output.stdout).unwrap(), stderr }
}

#[track_caller]
pub fn assert_says(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
}

#[track_caller]
pub fn assert_close(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{actual} is not within {tolerance} of {expected}");
}

/// The bytes of every file under `folder`.
pub fn snapshot(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let of_entry =
        |path: PathBuf| if path.is_dir() { snapshot(&path) } else { [(path.clone(), fs::read(path).unwrap())].into() };
    fs::read_dir(folder).unwrap().flat_map(|entry| of_entry(entry.unwrap().path())).collect()
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}
