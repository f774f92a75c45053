//! Where parameters live.
//!
//! Trainable ones share flat buffers, so that the optimizer is two kernels: wide master weights, wide gradients and,
//! in bf16, a rounded copy for the products. A frozen one has the form that its kernel reads, which under LoRA may
//! be quantised. The master weights may be offloaded to the host, and all of it may be `sharded` over several ranks.

mod flat;
mod joined;
mod layout;
mod overwritten;
mod parameter;
mod peers;
mod sharded;
mod stack;
mod whole;

use std::sync::Arc;

use candle_core::Tensor;
use hybrid_ops::kernels::copies::Copies;

pub(crate) use self::flat::{ALIGNMENT, FlatBuffers, Values};
pub(super) use self::joined::joined_dims;
use self::layout::{Layout, Lent, Plan};
pub(crate) use self::overwritten::OverwrittenGradients;
use self::parameter::Home;
pub(crate) use self::parameter::Parameter;
pub(crate) use self::peers::{Collective, CollectiveKind, Peers, Request, Server};
pub(crate) use self::sharded::Sharding;
use self::sharded::Slots;
pub(super) use self::sharded::{Direction, Unit};
use self::stack::Stack;
pub(super) use self::stack::{ROW_MULTIPLE, WeightViews};
use super::compute::Compute;
use super::declaration::{Declarations, ParameterInfo, WeightId};
use crate::error::{Result, bad_input};
use crate::model::spec::ModelSpec;

/// Where a model's parameters are to live. By default all are on the device.
#[derive(Clone, Default)]
pub(crate) struct Storage<'a> {
    /// It has no effect where products read the master weights themselves.
    pub offloads_masters: bool,
    pub sharding: Option<Sharding<'a>>,
}

pub(crate) struct Parameters {
    pub list: Vec<Parameter>,
    /// Of a sharded model, with this rank's pieces alone.
    pub flat: FlatBuffers,
    pub overwritten: OverwrittenGradients,
    /// They bring the adapters in the [`WeightViews::joined`] matrices up to date.
    pub(super) adapter_copies: Copies,
    views: Vec<WeightViews>,
    home: Arc<Home>,
    slots: Option<Arc<Slots>>,
}

/// For the parameters of a [`WeightId`]: another model's that are to serve in their place, if there are any.
pub(super) type Lender<'a> = &'a dyn Fn(&[ParameterInfo]) -> Option<Lent<'a>>;

impl Parameters {
    /// All start at zero, but for those that `lender` has, which must be frozen in both models.
    pub(super) fn new(
        spec: &ModelSpec,
        declared: &Declarations,
        compute: &Compute,
        trainable: &dyn Fn(&str) -> bool,
        storage: &Storage,
        lender: Lender,
    ) -> Result<Self> {
        let home = Arc::new(Home {
            compute: compute.clone(),
            peers: storage.sharding.as_ref().map(|sharding| sharding.peers.clone()),
            server: Default::default(),
            version: Default::default(),
        });
        let stacks = declared.weights.iter().map(|weight| {
            let parts = &declared.parameters[weight.clone()];
            (Stack::new(parts, compute, declared.lora.as_deref(), trainable), lender(parts))
        });
        let plan = Plan { stacks: stacks.collect(), home: home.clone(), offloads_masters: storage.offloads_masters };
        let (Layout { list, flat, views }, slots) = match &storage.sharding {
            Some(sharding) => sharded::lay_out(&plan, spec, sharding).map(|(layout, slots)| (layout, Some(slots)))?,
            None => (whole::lay_out(&plan, &declared.adapted)?, None),
        };
        let overwritten = OverwrittenGradients::new(declared, &list, &views, &flat.gradients)?;
        let adapter_copies = joined::copies(&declared.adapted, &views)?;
        Ok(Self { list, flat, overwritten, adapter_copies, views, home, slots })
    }

    /// That of a frozen model beside this one.
    pub(super) fn storage_of_companion(&self) -> Storage<'static> {
        let sharding = self.home.peers.clone().map(|peers| Sharding { peers, rows_together: &|_| None });
        Storage { offloads_masters: false, sharding }
    }

    /// What a companion borrows for the weight that begins with the parameter `first`.
    pub(super) fn lend(&self, declared: &Declarations, first: &str) -> Option<Lent<'_>> {
        let mut weights = declared.weights.iter().zip(&self.views);
        let (range, views) = weights.find(|(range, _)| self.list[range.start].info.name == first)?;
        Some((&self.list[range.clone()], views))
    }

    /// If so, a weight is there only while a pass is in its unit, and nothing made from it may be kept.
    pub(crate) fn is_sharded(&self) -> bool {
        self.slots.is_some()
    }

    /// A pass calls this before it works on `unit`. It is then done with the unit before. See [`Self::end_backward`].
    pub(super) fn enter(&self, unit: Unit, direction: Direction) -> Result<()> {
        self.slots.as_ref().map_or(Ok(()), |slots| slots.enter(unit, direction))
    }

    /// A pass that has gone backward through any unit calls this at its end.
    pub(super) fn end_backward(&self) -> Result<()> {
        self.slots.as_ref().map_or(Ok(()), |slots| slots.end_backward())
    }

    /// Whoever writes the flat buffers calls this first. The gradients there are then complete.
    pub(crate) fn before_change(&self) -> Result<()> {
        self.home.before_change()
    }

    pub(super) fn views(&self, weight: WeightId) -> &WeightViews {
        // The slot would hold another unit's weights, and nothing else would notice.
        assert!(self.slots.as_ref().is_none_or(|slots| slots.has_value(weight.0)), "a unit is used but not entered");
        &self.views[weight.0]
    }

    /// For each run of trainable rows: the first row, and the gradient.
    pub(super) fn gradients(&self, weight: WeightId) -> &[(usize, Tensor)] {
        &self.views[weight.0].gradients
    }

    /// The same, to add to.
    pub(super) fn open_gradients(&self, weight: WeightId) -> &[(usize, Tensor)] {
        let gradients = self.gradients(weight);
        let is_open = gradients.is_empty() || self.slots.as_ref().is_none_or(|slots| slots.takes_gradient(weight.0));
        assert!(is_open, "a unit gets gradients but is not entered backward");
        gradients
    }

    pub(crate) fn named(&self, name: &str) -> Result<&Parameter> {
        self.list
            .iter()
            .find(|parameter| parameter.info.name == name)
            .ok_or_else(|| bad_input!("the model has no parameter `{name}`"))
    }
}
