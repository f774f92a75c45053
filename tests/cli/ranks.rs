//! Several ranks are one run. All of them talk over loopback or shared memory.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::sandbox::{BINARY, Printed, Sandbox, assert_close, assert_says, expect_status, snapshot};

/// Uneven shares, several passes on a rank, a clipped gradient, a frozen stretch and a factor across the shards.
const AWKWARD: &str = "--set train={batch_size=7,micro_batch_size=2,freeze='layers.0.mlp.up'} \
                       --set optimizer={clip=0.5,lr_factors.norm=3} --set model.repeat=2";
const ENDLESS: &str = "--out run --resume --set train.steps=1e7 --set optimizer.warmup_steps=0";

/// Each with flags for all its runs.
#[derive(Clone, Copy)]
enum Engine {
    Mpi(&'static str),
    Nccl(&'static str),
}

const MPI: Engine = Engine::Mpi("");
const MPI_SHARDED: Engine = Engine::Mpi("--set train.shard=true");

impl Engine {
    fn command(self, sandbox: &Sandbox, ranks: usize, arguments: &str) -> Command {
        let (Self::Mpi(flags) | Self::Nccl(flags)) = self;
        let arguments = format!("--config tiny.toml {flags} {arguments}");
        let mut command = match self {
            Self::Mpi(_) => {
                let mut mpirun = sandbox.start("mpirun", &format!("-n {ranks} --oversubscribe --bind-to none"));
                mpirun.arg(BINARY).args(arguments.split_whitespace());
                mpirun
            }
            Self::Nccl(_) => sandbox.command(&format!("{arguments} --nproc {ranks} --device cuda")),
        };
        command.envs([
            ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
            ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,vader"),
            ("OMPI_MCA_oob_tcp_if_include", "lo"),
            ("OMPI_MCA_mpi_yield_when_idle", "1"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
        ]);
        command
    }

    #[track_caller]
    fn run(self, sandbox: &Sandbox, ranks: usize, arguments: &str) -> Printed {
        let (Self::Mpi(flags) | Self::Nccl(flags)) = self;
        let printed = expect_status(self.command(sandbox, ranks, arguments).output().unwrap(), 0);
        let is_sharded = ranks > 1 && [flags, arguments].concat().contains("shard=true");
        assert_eq!(printed.stderr.contains("sharded"), is_sharded, "{}", printed.stderr);
        printed
    }
}

#[track_caller]
fn assert_same_within(sandbox: &Sandbox, run: &str, reference: &str, tolerance: f64) {
    for field in ["step", "tokens", "targets", "loss", "valid_loss", "grad_norm"] {
        let (found, expected) = (sandbox.column(run, field), sandbox.column(reference, field));
        assert_eq!(found.len(), expected.len());
        found.iter().zip(&expected).for_each(|(&found, &expected)| assert_close(found, expected, tolerance));
        let worst = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).fold(0.0, f64::max);
        println!("{run}: {field} differs by {worst:.1e} at most");
    }
}

fn ranks_match_one_process(engine: Engine, counts: &[usize], tolerance: f64) {
    let sandbox = Sandbox::new();
    engine.run(&sandbox, 1, &format!("--out one {AWKWARD}"));
    for &ranks in counts {
        let printed = engine.run(&sandbox, ranks, AWKWARD);
        assert_eq!((printed.stdout.lines().count(), printed.stderr.matches("ranks, each on").count()), (1, 1));
        assert_same_within(&sandbox, printed.stdout.split(':').next().unwrap(), "one", tolerance);
    }
    assert_eq!(std::fs::read_dir(sandbox.path("runs")).unwrap().count(), counts.len());
}

/// Only the adapters travel, and a row's dropout does not depend on its rank.
fn ranks_train_the_same_adapters(engine: Engine) {
    let sandbox = Sandbox::new();
    sandbox.train("base", "");
    let lora = "--resume --set model.from=base --set lora={rank=3,dropout=0.2} --set train.batch_size=5";
    engine.run(&sandbox, 1, &format!("--out one {lora}"));
    for (ranks, step) in [(2, 6), (3, 10)] {
        engine.run(&sandbox, ranks, &format!("--out run {lora} --stop-after {step}"));
    }
    assert_same_within(&sandbox, "run", "one", 1e-4);
    let lowest = sandbox.column("run", "valid_loss").into_iter().fold(f64::MAX, f64::min);
    let best = sandbox.json("eval run@best --data valid.jsonl --seq-len 16 --device cpu");
    crate::sandbox::assert_close(best["loss"].as_f64().unwrap(), lowest, 1e-3);
}

/// Passes of one row are the same on any number of ranks, and so is their balance loss. Of three ranks, one has no rows.
fn ranks_train_the_same_experts(engine: Engine) {
    let sandbox = Sandbox::new();
    let balanced = "--set layer.gdn.mlp.balance_loss=1 --set train={batch_size=2,micro_batch_size=1} --resume";
    let settings = format!("{} {balanced}", crate::experts::EXPERTS);
    engine.run(&sandbox, 1, &format!("--out one {settings}"));
    for (ranks, step) in [(2, 5), (3, 10)] {
        engine.run(&sandbox, ranks, &format!("--out run {settings} --stop-after {step}"));
    }
    sandbox.assert_close_runs("run", "one", &["loss", "grad_norm", "valid_loss", "balance_loss", "max_expert_load"]);
}

fn a_checkpoint_resumes_under_other_ranks(engine: Engine) {
    let sandbox = Sandbox::new();
    // Of three ranks, one has no rows.
    let settings = "--resume --set train.batch_size=2 --set model.tie_embeddings=false";
    engine.run(&sandbox, 1, &format!("--out one {settings}"));
    for (ranks, step) in [(2, 3), (3, 7), (1, 10)] {
        engine.run(&sandbox, ranks, &format!("--out run {settings} --stop-after {step}"));
    }
    assert_same_within(&sandbox, "run", "one", 1e-4);
}

/// The ranks change within the first stage, at its end, and within the second. Of three, one has no rows.
fn ranks_distil_and_prefer_as_one_process_does(engine: Engine) {
    let sandbox = crate::preferences::with_base();
    let hybridise = crate::distilling::HYBRIDISE.replace("teacher", "base");
    for (name, config, fields) in [
        ("hybrid", hybridise.as_str(), ["loss", "grad_norm", "valid_loss", "valid_cross_entropy"]),
        ("dpo", crate::preferences::DPO, ["loss", "reward_margin", "valid_loss", "valid_reward_margin"]),
    ] {
        sandbox.write("tiny.toml", config);
        let settings = "--resume --set train={steps=10,batch_size=2}";
        engine.run(&sandbox, 1, &format!("--out {name}-alone {settings}"));
        for (ranks, step) in [(3, 2), (2, 4), (3, 7), (2, 10)] {
            engine.run(&sandbox, ranks, &format!("--out {name} {settings} --stop-after {step}"));
        }
        sandbox.assert_close_runs(name, &format!("{name}-alone"), &fields);
    }
}

/// An even cut of the flat buffers would go through a matrix.
fn ranks_share_out_muons_matrices(engine: Engine) {
    let sandbox = Sandbox::new();
    let run_under_changing_ranks = |name: &str, settings: &str| {
        let settings = format!("--resume --set optimizer.type=muon {settings}");
        engine.run(&sandbox, 1, &format!("--out {name}-alone {settings}"));
        for (ranks, step) in [(2, 3), (3, 7), (1, 10)] {
            engine.run(&sandbox, ranks, &format!("--out {name} {settings} --stop-after {step}"));
        }
    };
    run_under_changing_ranks("awkward", AWKWARD);
    assert_same_within(&sandbox, "awkward", "awkward-alone", 1e-4);
    // With one row a step the other ranks add only zeros to the gradients, so nothing may change a bit.
    run_under_changing_ranks("one-row", "--set train={batch_size=1,eval_every=0} --set optimizer.clip=0.5");
    assert_eq!(sandbox.column("one-row", "loss"), sandbox.column("one-row-alone", "loss"));
    for file in ["model", "optimizer"] {
        let bytes = |run: &str| sandbox.read(&format!("{run}/checkpoints/step-10/{file}.safetensors"));
        assert!(bytes("one-row") == bytes("one-row-alone"), "{file}.safetensors differs");
    }
}

/// Sharding, offload and the count of ranks all change from one checkpoint to the next. Of four ranks, one has no rows.
fn a_checkpoint_resumes_wherever_the_state_lives(engine: Engine, offload: &str, tolerance: f64) {
    let sandbox = Sandbox::new();
    // At the default `norm_eps`, this model turns a last bit into 1e-4 of the gradient's norm within eight steps.
    let settings = "--resume --set train.batch_size=3 --set model={tie_embeddings=false,norm_eps=1e-2}";
    engine.run(&sandbox, 1, &format!("--out one {settings}"));
    let [sharded, offloaded] = ["shard=true".to_owned(), format!("{offload}=true")];
    let both = format!("{sharded},{offloaded}");
    let state = "shard=false,offload_optimizer=true".to_owned();
    for (ranks, keys, step) in [(4, &sharded, 2), (1, &offloaded, 4), (3, &both, 6), (2, &state, 8), (2, &sharded, 10)]
    {
        engine.run(&sandbox, ranks, &format!("--out run {settings} --set train={{{keys}}} --stop-after {step}"));
    }
    assert_same_within(&sandbox, "run", "one", tolerance);
}

/// Prompts differ in length and answers end apart, so the ranks' passes do not line up.
fn sharded_ranks_answer_as_one_process_does(engine: Engine) {
    let sandbox = Sandbox::new();
    let row =
        |n: usize| format!("{{\"prompt\": \"{}\", \"completion\": \"{}\"}}\n", "a".repeat(n), "b".repeat(n % 3 + 1));
    sandbox.write("valid.jsonl", (1..8).map(row).collect::<String>());
    let flags = "--set data={seq_len=48,train='valid.jsonl'} --set answers={batch=2,max_tokens=4}";
    // Learning the answers magnifies any rounding 10,000 times, so both sides start from one run that has done so.
    engine.run(
        &sandbox,
        1,
        &format!("--out learnt {flags} --set train={{steps=60,eval_every=60}} --set optimizer.lr=0.01"),
    );
    let flags = format!("{flags} --set train={{branch_from='learnt',steps=62,eval_every=1}} --set optimizer.lr=1e-3");
    engine.run(&sandbox, 1, &format!("--out one {flags}"));
    engine.run(&sandbox, 3, &format!("--out run {flags}"));
    assert!(sandbox.column("one", "answer_accuracy").last() > Some(&0.0));
    for field in ["answer_accuracy", "answers_cut_off"] {
        assert_eq!(sandbox.column("run", field), sandbox.column("one", field));
    }
    assert_same_within(&sandbox, "run", "one", 1e-4);
}

/// The rank that is killed has the last pieces of the checkpoint, of which the leader has begun to write the first.
fn a_kill_during_a_sharded_save_loses_nothing(engine: Engine, status: i32) {
    let sandbox = Sandbox::new();
    let running = Running::start(engine, &sandbox, "--set train.save_every=1");
    let is_saving =
        || sandbox.checkpoints("run").iter().any(|name| !name.starts_with("step-") && !name.contains("best"));
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        assert!(Instant::now() < deadline, "no save was caught halfway");
        send("STOP", &running.last_rank);
        // A save that needs nothing more of that rank ends in this time.
        std::thread::sleep(Duration::from_millis(200));
        if is_saving() {
            break;
        }
        send("CONT", &running.last_rank);
    }
    running.end_by("KILL", status);
    assert_nothing_lost(engine, &sandbox);
}

/// A run of two ranks that has saved, and would never end by itself.
struct Running {
    launcher: Option<Child>,
    last_rank: String,
}

impl Running {
    fn start(engine: Engine, sandbox: &Sandbox, settings: &str) -> Self {
        let mut command = engine.command(sandbox, 2, &format!("{ENDLESS} {settings}"));
        let launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (process, deadline) = (launcher.id(), Instant::now() + Duration::from_secs(120));
        let mut running = Self { launcher: Some(launcher), last_rank: String::new() };
        while !sandbox.checkpoints("run").iter().any(|name| name.starts_with("step-")) {
            assert!(Instant::now() < deadline && running.launcher.as_mut().unwrap().try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(5));
        }
        let is_child = |name: &String| {
            std::fs::read_to_string(format!("/proc/{name}/status"))
                .is_ok_and(|status| status.contains(&format!("\nPPid:\t{process}\n")))
        };
        let names = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        running.last_rank = names.filter(is_child).last().unwrap();
        running
    }

    /// Signals one rank alone, and waits for the launcher.
    fn end_by(mut self, signal: &str, status: i32) -> Printed {
        send(signal, &self.last_rank);
        expect_status(self.launcher.take().unwrap().wait_with_output().unwrap(), status)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(launcher) = self.launcher.take() {
            send("TERM", &launcher.id().to_string());
        }
    }
}

fn send(signal: &str, process: &str) {
    Command::new("sh").args(["-c", &format!("kill -{signal} {process}")]).status().unwrap();
}

fn assert_nothing_lost(engine: Engine, sandbox: &Sandbox) {
    let steps = sandbox.column("run", "loss").len() + 1;
    let arguments = format!("{ENDLESS} --stop-after {steps}");
    engine.run(sandbox, 2, &arguments);
    engine.run(sandbox, 2, &arguments.replace("--out run", "--out unbroken"));
    sandbox.assert_same_run("run", "unbroken", steps as u64);
}

#[test]
fn a_build_without_an_engine_refuses_to_be_one_of_several_ranks() {
    let sandbox = Sandbox::new();
    let mut launches = vec![vec![("WORLD_SIZE", "2"), ("RANK", "1")]];
    if !cfg!(feature = "mpi") {
        launches.push(vec![("OMPI_COMM_WORLD_SIZE", "3"), ("OMPI_COMM_WORLD_RANK", "0")]);
        launches.push(vec![("SLURM_STEP_NUM_TASKS", "2"), ("SLURM_PROCID", "0")]);
    }
    for variables in launches {
        let printed = expect_status(sandbox.command("--config tiny.toml").envs(variables).output().unwrap(), 2);
        assert_says(&printed.stderr, "`--features mpi`");
    }
    sandbox.assert_refused("--config tiny.toml --nproc 2", "`--features nccl`");
    assert!(!sandbox.path("runs").exists());
    expect_status(
        sandbox.command("--config tiny.toml --nproc 1").envs([("WORLD_SIZE", "2"), ("RANK", "1")]).output().unwrap(),
        0,
    );
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_match_one_process() {
    ranks_match_one_process(MPI, &[2, 3], 1e-4);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_train_the_same_adapters() {
    ranks_train_the_same_adapters(MPI);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_train_the_same_experts() {
    [MPI, MPI_SHARDED].into_iter().for_each(ranks_train_the_same_experts);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_judge_each_answer_once() {
    let sandbox = Sandbox::new();
    sandbox.write("valid.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}\n".repeat(5));
    // A round is four rows, so the second leaves a rank without any.
    let flags = "--set data.seq_len=32 --set train.steps=1 --set answers={batch=1,max_tokens=1}";
    MPI.run(&sandbox, 2, &format!("--out run {flags}"));
    assert_eq!(sandbox.column("run", "answers_cut_off"), [5.0]);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_resumes_under_other_ranks() {
    a_checkpoint_resumes_under_other_ranks(MPI);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_distil_and_prefer_as_one_process_does() {
    ranks_distil_and_prefer_as_one_process_does(MPI);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_share_out_muons_matrices() {
    ranks_share_out_muons_matrices(MPI);
}

/// With one row a step the other ranks add only zeros to the gradients, so nothing may change a bit.
#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_round_to_fp8_as_one_process_does() {
    let sandbox = Sandbox::new();
    let settings = "--resume --precision fp8 --set train={batch_size=1,eval_every=0} --set optimizer.clip=0";
    MPI.run(&sandbox, 1, &format!("--out one {settings}"));
    MPI.run(&sandbox, 2, &format!("--out run {settings} --stop-after 4"));
    MPI_SHARDED.run(&sandbox, 3, &format!("--out run {settings}"));
    assert!(sandbox.weights("run/checkpoints/step-10") == sandbox.weights("one/checkpoints/step-10"));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_loses_nothing_to_a_rank_that_is_signalled_killed_or_frozen() {
    for (signal, status, phrase) in
        [("USR1", 138, "--resume goes on"), ("KILL", 137, "signal 9"), ("STOP", 1, "have not met for 10 s")]
    {
        let sandbox = Sandbox::new();
        let timeout = if signal == "STOP" { "--set train.rank_timeout=10" } else { "" };
        assert_says(&Running::start(MPI, &sandbox, timeout).end_by(signal, status).stderr, phrase);
        assert_nothing_lost(MPI, &sandbox);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_that_differ_or_fail_alone_end_the_run_with_the_cause() {
    let sandbox = Sandbox::new();
    sandbox.train("run", "--stop-after 1");
    let mut differing = MPI.command(&sandbox, 1, "--set data.train=valid.jsonl : -n 1");
    differing.args([BINARY, "--config", "tiny.toml"]);
    assert_says(&expect_status(differing.output().unwrap(), 2).stderr, "rank 1 and rank 0 differ in their data");
    // Checkpoints of one step with other weights, as two machines' disks may hold under one name.
    sandbox.train("other", "--stop-after 1 --set optimizer.lr=0.5");
    let mut differing = MPI.command(&sandbox, 1, "--set model.from=run : -n 1");
    differing.args([BINARY, "--config", "tiny.toml", "--set", "model.from=other"]);
    assert_says(&expect_status(differing.output().unwrap(), 2).stderr, "rank 1 and rank 0 differ in their model");
    let printed = expect_status(MPI.command(&sandbox, 2, "--out run").output().unwrap(), 2);
    assert_says(&printed.stderr, "error on rank 0: run holds a run already");
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_ranks_save_together_when_one_copy_of_the_data_is_damaged() {
    let sandbox = Sandbox::new();
    sandbox.write("long.txt", "0123456789".repeat(8000));
    for copy in ["sound", "damaged"] {
        sandbox.run(&format!("prepare --data long.txt --to {copy}"));
    }
    // In the second block of 32,768 tokens, which step 8 is the first to read.
    sandbox.flip_bit("damaged/shard-00000.tokens", 0.5);
    let settings = "--out run --set data={seq_len=64,shuffle=false} --set train={batch_size=70,save_every=0}";
    let mut ranks = MPI.command(&sandbox, 1, &format!("{settings} --set data.train=sound : -n 1"));
    ranks.arg(BINARY).args(format!("--config tiny.toml {settings} --set data.train=damaged").split(' '));
    let printed = expect_status(ranks.output().unwrap(), 1);
    assert_says(&printed.stderr, "rank 1 cannot read its data");
    assert_says(&printed.stderr, "shard-00000.tokens: the checksum");
    assert_eq!(sandbox.checkpoints("run"), ["step-7"]);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_sharded_ranks_match_one_process() {
    ranks_match_one_process(MPI_SHARDED, &[2, 3, 4], 1e-4);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_sharded_ranks_train_the_same_adapters() {
    ranks_train_the_same_adapters(MPI_SHARDED);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_sharded_ranks_distil_and_prefer_as_one_process_does() {
    ranks_distil_and_prefer_as_one_process_does(MPI_SHARDED);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_sharded_ranks_answer_as_one_process_does() {
    sharded_ranks_answer_as_one_process_does(MPI_SHARDED);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_resumes_sharded_offloaded_or_neither() {
    a_checkpoint_resumes_wherever_the_state_lives(MPI, "offload_optimizer", 1e-5);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_loses_nothing_to_a_kill_during_a_sharded_save() {
    a_kill_during_a_sharded_save_loses_nothing(MPI_SHARDED, 137);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs Open MPI and --features mpi")]
fn mpi_loses_nothing_to_a_sharded_save_without_room() {
    let sandbox = Sandbox::new();
    MPI_SHARDED.run(&sandbox, 2, &format!("{ENDLESS} --stop-after 5"));
    let before = snapshot(&sandbox.path("run/checkpoints"));
    // Writes fail past 16 KiB of a file, as they do when a disk fills up. MPI's shared memory would be such a file.
    sandbox.write("little-room", "trap '' XFSZ; ulimit -f 16; exec \"$@\"");
    let whole = MPI_SHARDED.command(&sandbox, 2, ENDLESS);
    let mut command = sandbox.start("mpirun", "");
    for argument in whole.get_args() {
        command.args(if argument == BINARY { &["bash", "little-room"][..] } else { &[] }).arg(argument);
    }
    command.envs(whole.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.envs([("OMPI_MCA_btl", "self,tcp"), ("OMPI_MCA_btl_tcp_if_include", "lo")]);
    let printed = expect_status(command.output().unwrap(), 1);
    assert_says(&printed.stderr, "cannot save step 8: cannot write");
    assert!(snapshot(&sandbox.path("run/checkpoints")) == before);
    MPI_SHARDED.run(&sandbox, 2, &format!("{ENDLESS} --stop-after 9"));
    MPI_SHARDED.run(&sandbox, 2, &format!("{ENDLESS} --stop-after 9").replace("--out run", "--out unbroken"));
    sandbox.assert_same_run("run", "unbroken", 9);
}

const NCCL_F32: Engine = Engine::Nccl("--precision f32");
const NCCL_SHARDED: Engine = Engine::Nccl("--precision f32 --set train.shard=true");

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_ranks_match_one_process() {
    ranks_match_one_process(NCCL_F32, &[2], 1e-4);
}

/// Another split of the rows rounds otherwise, so this finds only what goes wrong with the rounded weights.
#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_ranks_follow_one_process_in_bf16() {
    ranks_match_one_process(Engine::Nccl("--precision bf16"), &[2], 5e-3);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_ranks_train_the_same_adapters() {
    ranks_train_the_same_adapters(NCCL_F32);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_ranks_train_the_same_experts() {
    ranks_train_the_same_experts(NCCL_F32);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_resumes_under_other_ranks() {
    a_checkpoint_resumes_under_other_ranks(NCCL_F32);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_ranks_share_out_muons_matrices() {
    ranks_share_out_muons_matrices(NCCL_F32);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_loses_nothing_to_a_killed_rank() {
    let sandbox = Sandbox::new();
    assert_says(&Running::start(NCCL_F32, &sandbox, "").end_by("KILL", 1).stderr, "rank 1 has ended");
    assert_nothing_lost(NCCL_F32, &sandbox);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_sharded_ranks_match_one_process() {
    ranks_match_one_process(NCCL_SHARDED, &[2, 3, 4], 1e-4);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_sharded_ranks_train_the_same_adapters() {
    ranks_train_the_same_adapters(NCCL_SHARDED);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_sharded_ranks_distil_and_prefer_as_one_process_does() {
    ranks_distil_and_prefer_as_one_process_does(NCCL_SHARDED);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_sharded_ranks_answer_as_one_process_does() {
    sharded_ranks_answer_as_one_process_does(NCCL_SHARDED);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_resumes_sharded_offloaded_or_neither() {
    a_checkpoint_resumes_wherever_the_state_lives(NCCL_F32, "offload_optimizer", 1e-5);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_loses_nothing_to_a_kill_during_a_sharded_save() {
    a_kill_during_a_sharded_save_loses_nothing(NCCL_SHARDED, 1);
}

#[test]
#[ignore = "needs a CUDA card and --features nccl"]
fn nccl_resumes_with_offloaded_masters_in_bf16() {
    a_checkpoint_resumes_wherever_the_state_lives(Engine::Nccl("--precision bf16"), "offload_masters", 5e-3);
}
