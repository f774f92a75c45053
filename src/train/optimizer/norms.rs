//! Each trained parameter's squared gradient norm. In a sharded model, that is the sum over its pieces on all ranks.

use candle_core::Tensor;
use hybrid_ops::backend;
use hybrid_ops::kernels::adamw::{Segment, Segments};

use super::shards::TrainedParameter;
use crate::error::Result;
use crate::model::{Model, OverwrittenGradients};
use crate::parallel::Group;

pub(super) struct Norms {
    /// The parameters of which this rank holds any part.
    held: Measured,
    /// Those whose norm no product gives.
    unknown: Measured,
}

/// Some of the trained parameters.
struct Measured {
    segments: Option<Segments>,
    count: usize,
    /// For each trained parameter, its place if these come first, and then the others.
    places: Tensor,
}

impl Measured {
    fn new(trained: &[TrainedParameter], model: &Model, is_in: impl Fn(&TrainedParameter) -> bool) -> Result<Self> {
        let segment = |own: &TrainedParameter| Segment {
            range: own.range.clone(),
            rate_factor: 1.0,
            decays: false,
            is_overwritten: false,
        };
        let segments = Vec::from_iter(trained.iter().filter(|own| is_in(own)).map(segment));
        let count = segments.len();
        let mut inside = 0..;
        let mut outside = count as u32..;
        let places = trained.iter().filter_map(|own| if is_in(own) { inside.next() } else { outside.next() });
        Ok(Self {
            segments: (count > 0).then(|| Segments::new(segments)).transpose()?,
            count,
            places: Tensor::from_iter(places, &model.compute().device)?,
        })
    }

    fn sum_squares(&self, model: &Model, out: &Tensor) -> Result<()> {
        let Some(segments) = &self.segments else { return Ok(()) };
        Ok(segments.sum_squares(model.compute().kernels, &model.parameters().flat.gradients, out)?)
    }

    /// Measures these, and takes the others' squares from `known`, or else as zero.
    fn fill(&self, model: &Model, known: Option<&Tensor>, squares: &Tensor) -> Result<()> {
        let all = backend::zeros(squares.dims(), squares.dtype(), squares.device())?;
        self.sum_squares(model, &all.narrow(0, 0, self.count)?)?;
        if let Some(known) = known {
            backend::assign(&all.narrow(0, self.count, all.elem_count() - self.count)?, known)?;
        }
        Ok(backend::assign(squares, &all.index_select(&self.places, 0)?)?)
    }
}

impl Norms {
    pub fn new(trained: &[TrainedParameter], model: &Model) -> Result<Self> {
        let is_held = |own: &TrainedParameter| !own.range.is_empty();
        let is_measured = |own: &TrainedParameter| is_held(own) && !OverwrittenGradients::measures(own.parameter);
        Ok(Self { held: Measured::new(trained, model, is_held)?, unknown: Measured::new(trained, model, is_measured)? })
    }

    /// All ranks get the same `squares`. `known` are those of the [`OverwrittenGradients`].
    pub fn measure(&self, model: &Model, group: &Group, known: Option<&Tensor>, squares: &Tensor) -> Result<()> {
        if known.is_some() {
            return self.unknown.fill(model, known, squares);
        }
        if !model.parameters().is_sharded() {
            return self.held.sum_squares(model, squares);
        }
        self.held.fill(model, None, squares)?;
        group.start_all_reduce(squares)?;
        group.finish_transfers()
    }
}
