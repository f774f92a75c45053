//! The gradients of the blocks' matrices, which a step overwrites instead of adding to zeros.
//!
//! That saves two passes over them: the optimizer leaves them as they are, and the next step's first product does not
//! read them. Experts have so many parameters for their work that a third pass weighs too, so their product also
//! measures the norm, which holds unless a later micro-batch adds to it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::Tensor;
use hybrid_ops::backend;

use super::parameter::Parameter;
use super::stack::WeightViews;
use crate::error::Result;
use crate::model::declaration::{Declarations, Role, WeightId};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Holds {
    /// What any other gradient does: zeros, and all that has been added since.
    Sum,
    /// The gradient of an earlier step.
    Stale,
    /// One product's result.
    Written,
}

struct Gradient {
    /// One for each run of trained rows.
    runs: Vec<Tensor>,
    /// Of experts: its place among the squared norms.
    square: Option<usize>,
}

pub(crate) struct OverwrittenGradients {
    /// For each weight that has one, its place in the next two fields.
    places: BTreeMap<usize, usize>,
    gradients: Vec<Gradient>,
    holds: Mutex<Vec<Holds>>,
    /// In the order of the parameters.
    squares: Option<Tensor>,
}

impl OverwrittenGradients {
    pub(crate) fn covers(parameter: &Parameter) -> bool {
        (parameter.info.role == Role::Projection || parameter.info.is_of_experts()) && parameter.trained.is_some()
    }

    /// Whether the product that overwrites it gives its norm.
    pub(crate) fn measures(parameter: &Parameter) -> bool {
        Self::covers(parameter) && parameter.info.is_of_experts()
    }

    /// `all` are the flat gradients. Until [`Self::leave_stale`], these are gradients like any other.
    pub(super) fn new(
        declared: &Declarations,
        list: &[Parameter],
        views: &[WeightViews],
        all: &Tensor,
    ) -> Result<Self> {
        let mut places = BTreeMap::new();
        let mut gradients = Vec::new();
        let mut measured = 0..;
        for (weight, parameters) in declared.weights.iter().enumerate() {
            if let Some(parameter) = list[parameters.clone()].iter().find(|parameter| Self::covers(parameter)) {
                places.insert(weight, gradients.len());
                gradients.push(Gradient {
                    runs: views[weight].gradients.iter().map(|(_, run)| run.clone()).collect(),
                    square: if Self::measures(parameter) { measured.next() } else { None },
                });
            }
        }
        let squares = (measured.start > 0).then(|| backend::zeros(&[measured.start], all.dtype(), all.device()));
        let holds = Mutex::new(vec![Holds::Sum; gradients.len()]);
        Ok(Self { places, holds, gradients, squares: squares.transpose()? })
    }

    fn holds(&self) -> MutexGuard<'_, Vec<Holds>> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Comes before each product for the gradient of `weight`, and says whether that is to overwrite it.
    pub(in crate::model) fn is_first_term(&self, weight: WeightId) -> bool {
        let Some(&place) = self.places.get(&weight.0) else { return false };
        let holds = &mut self.holds()[place];
        *holds = if *holds == Holds::Stale { Holds::Written } else { Holds::Sum };
        *holds == Holds::Written
    }

    /// The same for experts. If the product is to overwrite their gradient: where its squared norm goes.
    pub(in crate::model) fn next_term(&self, weight: WeightId) -> candle_core::Result<Option<Tensor>> {
        let square = self.is_first_term(weight).then(|| self.gradients[self.places[&weight.0]].square).flatten();
        self.squares.as_ref().zip(square).map(|(squares, place)| squares.narrow(0, place, 1)).transpose()
    }

    /// Says that they have been applied, whatever they hold now. Nothing may read them before [`Self::settle`].
    pub(crate) fn leave_stale(&self) {
        self.holds().fill(Holds::Stale);
    }

    /// Zeroes those that no product has reached since. Gives the experts' squared norms, if all are known.
    pub(crate) fn settle(&self) -> Result<Option<&Tensor>> {
        let mut are_known = true;
        for (holds, gradient) in self.holds().iter_mut().zip(&self.gradients) {
            are_known &= gradient.square.is_none() || *holds == Holds::Written;
            if std::mem::replace(holds, Holds::Sum) == Holds::Stale {
                gradient.runs.iter().try_for_each(backend::zero)?;
            }
        }
        Ok(self.squares.as_ref().filter(|_| are_known))
    }
}
