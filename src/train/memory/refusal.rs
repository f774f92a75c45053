//! The plan of a workload, or else why none fits and what would. Each remedy that is named has been planned.

use super::estimate::{Estimate, Estimator};
use super::limits::Limits;
use super::plan::{Given, Plan};
use super::planner::{Planner, SHARES, has_balance_loss};
use super::workload::{DeviceKind, Target, Workload, quantization};
use crate::console::grouped;
use crate::error::{Error, Result, bad_input, failure};
use crate::lora::require_quantisable;
use crate::model::spec::{AdapterSpec, LoraSpec, ModelSpec, Quantization};
use crate::model::{GIB, Role};
use crate::train::config::RunConfig;

const MOST_CARDS: usize = 1024;
const SHORTEST_SEQ_LEN: usize = 128;
/// Of the adapters that are tried in place of a full tune.
const RANK: usize = 16;
const FOUR_BITS: Quantization = Quantization::Trellis;

/// What a workload comes to within some limits.
pub(crate) struct Verdict {
    /// Of the fastest plan that fits, or else of the smallest.
    pub estimate: Estimate,
    /// If none fits: changes of which any one would be enough, each a phrase after "it would fit".
    pub remedies: Option<Vec<String>>,
}

impl Workload<'_> {
    /// It keeps the `earlier` plan of a resumed run where that still fits. Keys of the config come before both.
    pub(crate) fn judge(&self, target: Target, limits: &Limits, earlier: Option<Plan>) -> Result<Verdict> {
        let estimator = &Estimator::new(self, target);
        let given = Given::by(&self.config.train);
        let planner = Planner::new(estimator, given)?;
        let kept = earlier.and_then(|earlier| Planner::new(estimator, given.or(earlier)).ok()?.fastest(limits));
        if let Some(estimate) = kept.or_else(|| planner.fastest(limits)) {
            return Ok(Verdict { estimate, remedies: None });
        }
        let estimate = planner.smallest(limits.host).ok_or_else(|| failure!("the keys of `[train]` allow no plan"))?;
        Ok(Verdict { estimate, remedies: Some(Search { workload: self, target, limits, given }.remedies(&planner)) })
    }

    /// [`Self::judge`], with an error if the run cannot fit.
    pub(crate) fn plan(&self, target: Target, limits: &Limits, earlier: Option<Plan>) -> Result<Estimate> {
        match self.judge(target, limits, earlier)? {
            Verdict { estimate, remedies: None } => Ok(estimate),
            Verdict { estimate, remedies: Some(remedies) } => Err(self.refusal(&estimate, limits, &remedies)),
        }
    }

    fn refusal(&self, smallest: &Estimate, limits: &Limits, remedies: &[String]) -> Error {
        let mut message = format!(
            "the run cannot fit: with {}, it needs {smallest}, and {:.2} GiB of memory {}",
            smallest.plan,
            limits.device / GIB,
            limits.origin
        );
        if smallest.host > 0.0 && limits.host.is_finite() {
            let [needed, free] = [smallest.host, limits.host].map(|bytes| bytes / GIB);
            let each = if self.ranks > 1 { " for each rank" } else { "" };
            message += &format!("; of the host's memory it needs {needed:.2} GiB{each}, and {free:.2} are free");
        }
        let longest = self.longest_row.max(self.longest_valid_row);
        if longest > self.config.data.row_len() {
            message += &format!("; its longest row, of training or validation, has {} tokens", grouped(longest));
        }
        bad_input!("{message}. It would fit\n  {}", remedies.join("\n  or "))
    }
}

/// For changes that make a workload fit.
struct Search<'a> {
    workload: &'a Workload<'a>,
    target: Target,
    limits: &'a Limits,
    given: Given,
}

impl Search<'_> {
    fn remedies(&self, planner: &Planner) -> Vec<String> {
        let mut remedies = Vec::from_iter(self.fewer_keys());
        remedies.extend(self.smaller_balance());
        remedies.extend(self.more_host(planner));
        remedies.extend(self.more_cards());
        remedies.extend(self.shorter_rows());
        remedies.extend(self.adapters());
        if let Some(smallest) = planner.smallest(self.limits.host).filter(|own| own.host <= self.limits.host) {
            remedies.push(format!("in {:.0} GiB of memory on the device", (smallest.total() / SHARES[0] / GIB).ceil()));
        }
        if remedies.is_empty() {
            remedies.push("with a smaller model".to_owned());
        }
        remedies
    }

    fn fits(&self, workload: &Workload, given: Given) -> bool {
        let estimator = Estimator::new(workload, self.target);
        Planner::new(&estimator, given).is_ok_and(|planner| planner.fastest(self.limits).is_some())
    }

    /// The same data and teacher for another model or config.
    fn variant<'b>(&self, spec: &'b ModelSpec, config: &'b RunConfig) -> Workload<'b> {
        let Workload { spec: own, ranks, document_len, longest_row, longest_valid_row, teacher, .. } = self.workload;
        let is_newly_adapted = own.lora.is_none() && spec.lora.is_some();
        let trainable =
            |name: &str| if is_newly_adapted { AdapterSpec::is_name(name) } else { self.workload.is_trained(name) };
        Workload {
            ranks: *ranks,
            document_len: *document_len,
            longest_row: *longest_row,
            longest_valid_row: *longest_valid_row,
            teacher: teacher.clone(),
            ..Workload::new(spec, config, &trainable)
        }
    }

    fn fewer_keys(&self) -> Option<String> {
        let each = Vec::from_iter(self.given.without_each());
        let keys = match each.iter().find(|(_, others)| self.fits(self.workload, *others)) {
            Some((key, _)) => format!("`train.{key}`"),
            None if each.len() > 1 && self.fits(self.workload, Given::default()) => {
                Vec::from_iter(each.iter().map(|(key, _)| format!("`train.{key}`"))).join(" and ")
            }
            None => return None,
        };
        Some(format!("with {keys} left out"))
    }

    fn smaller_balance(&self) -> Option<String> {
        let is_held = has_balance_loss(self.workload.spec) && self.given.micro_batch_size.is_none();
        (is_held && self.fits(self.workload, Given { micro_batch_size: Some(1), ..self.given }))
            .then(|| "with `train.micro_batch_size` = 1, which takes the balance loss over each row".to_owned())
    }

    fn more_host(&self, planner: &Planner) -> Option<String> {
        let estimate = planner.fastest(&Limits { host: f64::INFINITY, ..self.limits.clone() })?;
        let each = if self.workload.ranks > 1 { " for each rank" } else { "" };
        Some(format!("with {:.0} GiB of the host's memory free{each}", (estimate.host / GIB).ceil()))
    }

    fn more_cards(&self) -> Option<String> {
        let Workload { spec, config, ranks, .. } = self.workload;
        let mut workload = self.variant(spec, config);
        let counts = std::iter::successors(Some((ranks + 1).next_power_of_two()), |count| Some(2 * count));
        let mut counts = counts.take_while(|&count| count <= MOST_CARDS && self.target.kind == DeviceKind::Cuda);
        let count = counts.find(|&count| {
            workload.ranks = count;
            self.fits(&workload, self.given)
        })?;
        let host = if self.limits.host.is_finite() { ", each with as much of a host's memory" } else { "" };
        Some(format!("on {count} such cards{host}"))
    }

    fn shorter_rows(&self) -> Option<String> {
        let Workload { spec, config, longest_row, longest_valid_row, .. } = self.workload;
        let longest = config.data.seq_len().max(*longest_row).max(*longest_valid_row);
        let lengths = std::iter::successors(Some(longest.next_power_of_two() / 2), |length| Some(length / 2));
        let length = lengths.take_while(|&length| length >= SHORTEST_SEQ_LEN).find(|&length| {
            let mut config = (*config).clone();
            config.data.seq_len = Some(length.min(config.data.seq_len()));
            let [longest_row, longest_valid_row] = [longest_row, longest_valid_row].map(|&own| own.min(length));
            self.fits(&Workload { longest_row, longest_valid_row, ..self.variant(spec, &config) }, self.given)
        })?;
        Some(match length >= config.data.seq_len() {
            true => format!("with no example of over {} tokens", grouped(length)),
            false => format!("with `data.seq_len` = {length}"),
        })
    }

    /// These change what is learnt, so only the user may choose them.
    fn adapters(&self) -> Option<String> {
        let Workload { spec, config, network, .. } = self.workload;
        let projections = network.parameters().iter().filter(|info| info.role == Role::Projection);
        let adapters = projections.map(|info| AdapterSpec { parts: vec![info.name.clone()], rank: RANK, alpha: 1.0 });
        let new =
            LoraSpec { adapters: adapters.collect(), rslora: false, tokens: Vec::new(), dropout: 0.0, quantize: None };
        let lora = spec.lora.clone().unwrap_or(new);
        let fits =
            |lora| self.fits(&self.variant(&ModelSpec { lora: Some(lora), ..(*spec).clone() }, config), self.given);
        let with_adapters = format!("with `[lora]` of rank {RANK}");
        if spec.lora.is_none() && fits(lora.clone()) {
            return Some(with_adapters);
        }
        let can_shrink = quantization(spec) != Some(FOUR_BITS) && require_quantisable(spec, FOUR_BITS, "").is_ok();
        let start = if spec.lora.is_none() { with_adapters + " and" } else { "with".to_owned() };
        (can_shrink && fits(LoraSpec { quantize: Some(FOUR_BITS), ..lora }))
            .then(|| format!("{start} `lora.quantize` = \"{FOUR_BITS}\""))
    }
}
