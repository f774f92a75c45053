//! Checks every fused kernel on a device against its plain form in f64. `selftest` and the tests both run these.
//!
//! A [`Case`] describes one call of an op, forward and backward; `harness.rs` runs it and judges each output and each
//! gradient apart.

mod attention;
mod case;
mod decoding;
mod divergence;
mod experts;
mod first_use;
mod fp8;
mod gdn;
mod glue;
mod harness;
mod head;
mod mlp;
mod muon;
mod optimizer;
mod thin;
mod weights;

use candle_core::{DType, Device, Result};
use rayon::prelude::*;

pub use case::Case;
pub use first_use::{check_first_use, quick_check};
pub use harness::Finding;
pub(crate) use harness::normal_values;

/// Named `<op>: <what is special>`.
pub fn cases() -> Vec<Case> {
    [
        gdn::cases(),
        attention::cases(),
        glue::cases(),
        divergence::cases(),
        experts::cases(),
        fp8::cases(),
        head::cases(),
        mlp::cases(),
        muon::cases(),
        optimizer::cases(),
        decoding::cases(),
        weights::cases(),
        thin::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// The activation types that have fused kernels on `device`.
pub fn fused_types(device: &Device) -> &'static [DType] {
    if device.is_cpu() { &[DType::F32] } else { &[DType::F32, DType::BF16] }
}

/// Runs the cases whose name starts with `prefix`, hands each one's line to `print`, and returns (passed, failed).
pub fn run(device: &Device, dtypes: &[DType], prefix: &str, print: impl FnMut(&str)) -> Result<(usize, usize)> {
    let cases: Vec<_> = cases().into_iter().filter(|case| case.name.starts_with(prefix)).collect();
    if cases.is_empty() || dtypes.is_empty() {
        candle_core::bail!("no check's name starts with {prefix:?}");
    }
    run_cases(device, dtypes, cases, print)
}

/// As [`run`], for any choice of cases.
pub fn run_cases(
    device: &Device,
    dtypes: &[DType],
    cases: Vec<Case>,
    mut print: impl FnMut(&str),
) -> Result<(usize, usize)> {
    let (mut passed, mut failed) = (0, 0);
    let has_fp8 = crate::kernels::fp8::check_device(device).is_ok() && !crate::backend::metal::is_emulated();
    let cases = cases.iter().filter(|case| has_fp8 || !case.needs_fp8);
    let checks: Vec<_> = cases.flat_map(|case| dtypes.iter().map(move |&dtype| (case, dtype))).collect();
    for batch in checks.chunks(8 * rayon::current_num_threads()) {
        // The plain forms take nearly all the time, and use one core each.
        let expectations: Vec<_> =
            batch.par_iter().with_max_len(1).map(|(case, dtype)| case.expectation(*dtype)).collect();
        for (&(case, dtype), expectation) in batch.iter().zip(expectations) {
            let (passes, details) = match case.check(device, expectation?) {
                Ok(findings) => (findings.iter().all(Finding::passes), describe(&findings)),
                Err(error) => (false, error.to_string()),
            };
            print(&format!("{} {:4} {:58} {details}", if passes { "ok  " } else { "FAIL" }, dtype.as_str(), case.name));
            *(if passes { &mut passed } else { &mut failed }) += 1;
        }
    }
    Ok((passed, failed))
}

fn describe(findings: &[Finding]) -> String {
    let describe = |finding: &Finding| match finding.passes() {
        true => format!("{} {:.1e}", finding.tensor, finding.error),
        false => format!("{} {:.1e} (LIMIT {:.0e})", finding.tensor, finding.error, finding.limit),
    };
    findings.iter().map(describe).collect::<Vec<_>>().join(", ")
}
