//! The parameters of a model that this process holds whole.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::joined;
use super::layout::{Layout, Plan, part};
use super::parameter::{Parameter, Store};
use super::stack::{Part, Stack, WeightViews};
use crate::error::Result;
use crate::model::declaration::Adapted;

/// Merged matrices must stay together, so one trainable part brings the others into the flat buffers.
pub(super) fn lay_out(plan: &Plan, adapted: &[Adapted]) -> Result<Layout> {
    let compute = &plan.home.compute;
    let room = |stack: &Stack| if stack.has_trained_part() { stack.room() } else { 0 };
    let mut layout = Layout::new(plan, plan.stacks.iter().map(|(stack, _)| room(stack)).sum())?;
    let by_base: HashMap<_, _> = adapted.iter().map(|adapted| (adapted.base.0, adapted)).collect();
    let mut start = 0;
    for (weight, (stack, lent)) in plan.stacks.iter().enumerate() {
        if let Some((parameters, views)) = *lent {
            layout.list.extend_from_slice(parameters);
            // Any room is for the lender's adapters.
            layout.views.push(WeightViews { joined: None, ..views.clone() });
        } else if let Some(format) = stack.format {
            let matrix = Arc::new(stack.quantised(stack.rows, format, compute)?);
            for own in &stack.parts {
                let store = Store::Quantised { matrix: matrix.clone(), rows: own.rows.clone(), bytes: None };
                add(&mut layout, plan, own, None, store);
            }
            layout.views.push(stack.quantised_views(matrix)?);
        } else if let Some(views) = joined::allocate(stack, by_base.get(&weight).copied(), compute)? {
            for own in &stack.parts {
                let store = Store::Joined(views.value.narrow(0, own.rows.start, own.rows.len())?);
                add(&mut layout, plan, own, None, store);
            }
            layout.views.push(views);
        } else {
            let in_flat = stack.has_trained_part().then_some(start);
            let (value, exact) = layout.allocate(stack, in_flat, stack.elements(), compute)?;
            for own in &stack.parts {
                let span = stack.span(0, &own.rows);
                let exact = exact.as_ref().map(|exact| exact.part(&span)).transpose()?;
                let trained = own.is_trained.then(|| stack.span(start, &own.rows));
                add(&mut layout, plan, own, trained, Store::Dense { value: part(&value, &span)?, exact });
            }
            let gradient = in_flat.map(|start| layout.flat.gradients.narrow(0, start, stack.elements())).transpose()?;
            layout.views.push(stack.dense_views(&value, gradient.as_ref())?);
        }
        start += room(stack);
    }
    Ok(layout)
}

fn add(layout: &mut Layout, plan: &Plan, part: &Part, trained: Option<Range<usize>>, store: Store) {
    layout.list.push(Parameter {
        info: part.info.clone(),
        trained,
        pieces: Vec::new(),
        held: 0..part.rows.len(),
        store,
        home: plan.home.clone(),
        index: layout.list.len(),
    });
}
