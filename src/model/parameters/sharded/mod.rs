//! The parameters of a model that is split over several ranks, as in ZeRO's third stage (Rajbhandari et al.,
//! arXiv:1910.02054).
//!
//! A rank keeps only its *pieces*: runs of rows, with their gradients and master weights. Layers see whole weights and
//! gradients, as ever, but these lie in a few *slots* that the units of the model take in turn.

mod dealer;
mod exchange;
mod slots;
mod units;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Tensor};

use self::dealer::{Dealer, Rows};
use self::exchange::{Route, Routes};
pub(super) use self::slots::Slots;
pub(in crate::model) use self::units::{Direction, Unit};
use self::units::{SLOTS, Units};
use super::flat::ALIGNMENT;
use super::layout::{Layout, Plan, part, zeros};
use super::parameter::{Parameter, Piece, Store};
use super::peers::Peers;
use super::stack::{Part, Stack};
use crate::error::Result;
use crate::model::compute::Compute;
use crate::model::declaration::ParameterInfo;
use crate::model::quantised::{self, QuantisedMatrix};
use crate::model::spec::ModelSpec;

/// How a model is split.
#[derive(Clone)]
pub(crate) struct Sharding<'a> {
    pub peers: Arc<dyn Peers>,
    /// The rows of a trained matrix that the optimizer needs on one rank, if that is more than one.
    pub rows_together: &'a dyn Fn(&ParameterInfo) -> Option<usize>,
}

pub(super) fn lay_out(plan: &Plan, spec: &ModelSpec, sharding: &Sharding) -> Result<(Layout, Arc<Slots>)> {
    let units = Units::new(spec);
    let unit_of_weight = unit_of_each_stack(plan, units);
    let mut pieces = deal(plan, &unit_of_weight, units, sharding);
    let rank = sharding.peers.rank();
    let held = |pieces: &[Piece]| pieces.iter().find(|piece| piece.rank == rank).map_or(0..0, |own| own.rows.clone());

    let trained = plan.stacks.iter().flat_map(|(stack, _)| {
        stack
            .parts
            .iter()
            .filter(|part| part.is_trained)
            .map(|part| held(&pieces[&part.info.name]).len() * stack.row_length)
    });
    let mut layout = Layout::new(plan, trained.map(|length| length.next_multiple_of(ALIGNMENT)).sum())?;
    let (places, mut routes) = place_in_slots(plan, &unit_of_weight, units)?;
    let mut flat_end = 0;
    for (((stack, lent), place), &unit) in plan.stacks.iter().zip(&places).zip(&unit_of_weight) {
        let matrix =
            gathered_matrix(stack, lent.and_then(|(_, views)| views.quantised.as_deref()), place, &plan.home.compute)?;
        for (position, own) in stack.parts.iter().enumerate() {
            let parameter = match lent {
                Some((parameters, _)) => parameters[position].clone(),
                None => {
                    let pieces = pieces.remove(&own.info.name).unwrap_or_default();
                    let held = held(&pieces);
                    let length = held.len() * stack.row_length;
                    let trained = own.is_trained.then(|| flat_end..flat_end + length);
                    flat_end = trained.as_ref().map_or(flat_end, |range| range.end.next_multiple_of(ALIGNMENT));
                    let store = match &matrix {
                        Some(matrix) => quantised_store(matrix, own, held.len(), place)?,
                        None => {
                            let start = trained.as_ref().map(|range| range.start);
                            let (value, exact) = layout.allocate(stack, start, length, &plan.home.compute)?;
                            Store::Dense { value, exact }
                        }
                    };
                    let home = plan.home.clone();
                    Parameter { info: own.info.clone(), trained, pieces, held, store, home, index: layout.list.len() }
                }
            };
            add_routes(&mut routes[unit], &parameter, own, place, &layout.flat.gradients, rank)?;
            layout.list.push(parameter);
        }
        routes[unit].padding.push(place.rows(&stack.padding())?);
        layout.views.push(match matrix {
            Some(matrix) => stack.quantised_views(matrix)?,
            None => stack.dense_views(&place.value, place.gradient.as_ref())?,
        });
    }

    let slots = Arc::new(Slots {
        units,
        routes,
        unit_of_weight,
        parameters: layout.list.clone(),
        home: plan.home.clone(),
        peers: sharding.peers.clone(),
        contents: Default::default(),
    });
    plan.home.server.get_or_init(|| sharding.peers.enrol(Arc::<Slots>::downgrade(&slots)));
    Ok((layout, slots))
}

/// What belongs to no layer is the embedding's if it is declared before the blocks, and else the head's.
fn unit_of_each_stack(plan: &Plan, units: Units) -> Vec<usize> {
    let mut outside = Unit::Embedding;
    let unit = |(stack, _): &(Stack, _)| match stack.parts[0].info.layer {
        Some(layer) => {
            outside = Unit::Head;
            Unit::Block(layer)
        }
        None => outside,
    };
    plan.stacks.iter().map(unit).map(|unit| units.number(unit)).collect()
}

/// The pieces of each parameter that is not lent, by its name.
fn deal(plan: &Plan, unit_of_weight: &[usize], units: Units, sharding: &Sharding) -> HashMap<String, Vec<Piece>> {
    // Frozen parameters, those that train in whole matrices and the other trained ones differ in their bytes and in the
    // work of an update. So each kind is spread evenly by itself.
    let mut of_kind = [(); 3].map(|()| vec![Vec::new(); units.count()]);
    for ((stack, _), &unit) in plan.stacks.iter().zip(unit_of_weight).filter(|((_, lent), _)| lent.is_none()) {
        for &Part { info, is_trained, .. } in &stack.parts {
            let whole = (sharding.rows_together)(info).filter(|_| is_trained);
            let count = info.shape[0];
            let together = whole.unwrap_or(if info.is_matrix { 1 } else { count });
            let kind = usize::from(is_trained) + usize::from(whole.is_some());
            of_kind[kind][unit].push((info.name.clone(), Rows { count, length: stack.row_length, together }));
        }
    }
    let mut pieces = HashMap::new();
    for units in of_kind {
        let mut dealer = Dealer::new(sharding.peers.size());
        for unit in units {
            let (names, rows): (Vec<_>, Vec<_>) = unit.into_iter().unzip();
            pieces.extend(names.into_iter().zip(dealer.deal(&rows)));
        }
    }
    pieces
}

/// Where a stack lies in its slot. Both tensors are flat.
struct Place {
    /// Its bytes, if it is quantised.
    value: Tensor,
    /// The elements of a row in `value`.
    row_length: usize,
    gradient: Option<Tensor>,
}

impl Place {
    fn rows(&self, rows: &Range<usize>) -> candle_core::Result<Tensor> {
        self.value.narrow(0, rows.start * self.row_length, rows.len() * self.row_length)
    }
}

/// A slot has a buffer for each of these.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Content {
    Values(DType),
    Gradients,
}

/// Allocates the slots. Gives each stack's place, and each unit's routes with only their `gradient_room`.
fn place_in_slots(plan: &Plan, unit_of_weight: &[usize], units: Units) -> Result<(Vec<Place>, Vec<Routes>)> {
    let compute = &plan.home.compute;
    let mut used = HashMap::<(usize, Content), usize>::new();
    let mut take = |unit, content, length: usize| {
        let end = used.entry((unit, content)).or_default();
        let start = std::mem::replace(end, (*end + length).next_multiple_of(ALIGNMENT));
        (content, start..start + length)
    };
    let wanted = Vec::from_iter(plan.stacks.iter().zip(unit_of_weight).map(|((stack, _), &unit)| {
        let (dtype, row_length) = match stack.format {
            Some(format) => (DType::U8, quantised::row_bytes(format, stack.row_length)),
            None => (stack.dtype, stack.row_length),
        };
        let gradient = stack.has_trained_part().then(|| take(unit, Content::Gradients, stack.elements()));
        (unit, row_length, take(unit, Content::Values(dtype), stack.rows * row_length), gradient)
    }));

    let mut lengths = [(); SLOTS].map(|()| HashMap::<Content, usize>::new());
    for (&(unit, content), &length) in &used {
        let longest = lengths[units.slot(unit)].entry(content).or_default();
        *longest = length.max(*longest);
    }
    let mut buffers = HashMap::new();
    for (slot, lengths) in lengths.into_iter().enumerate() {
        for (content, length) in lengths {
            let dtype = if let Content::Values(dtype) = content { dtype } else { compute.wide() };
            buffers.insert((slot, content), zeros(length, dtype, &compute.device)?);
        }
    }
    let view = |unit, (content, range): (Content, Range<usize>)| part(&buffers[&(units.slot(unit), content)], &range);

    let places = wanted.into_iter().map(|(unit, row_length, value, gradient)| {
        let gradient = gradient.map(|gradient| view(unit, gradient)).transpose()?;
        Ok(Place { value: view(unit, value)?, row_length, gradient })
    });
    let routes = (0..units.count()).map(|unit| {
        let room = used.get(&(unit, Content::Gradients)).map(|&length| view(unit, (Content::Gradients, 0..length)));
        Ok(Routes { gradient_room: room.transpose()?, ..Routes::default() })
    });
    Ok((places.collect::<Result<_>>()?, routes.collect::<Result<_>>()?))
}

/// A quantised stack as it lies in its slot. If it is `lent`, it has the scales of that matrix.
fn gathered_matrix(
    stack: &Stack,
    lent: Option<&QuantisedMatrix>,
    place: &Place,
    compute: &Compute,
) -> Result<Option<Arc<QuantisedMatrix>>> {
    let Some(format) = stack.format else { return Ok(None) };
    let bytes = place.value.reshape((stack.rows, place.row_length))?;
    let matrix = match lent {
        Some(lent) => lent.over(bytes),
        None => stack.quantised(0, format, compute)?.over(bytes),
    };
    Ok(Some(Arc::new(matrix)))
}

fn quantised_store(matrix: &Arc<QuantisedMatrix>, part: &Part, held_rows: usize, place: &Place) -> Result<Store> {
    let bytes = zeros(held_rows * place.row_length, DType::U8, place.value.device())?;
    let bytes = Some(bytes.reshape((held_rows, place.row_length))?);
    Ok(Store::Quantised { matrix: matrix.clone(), rows: part.rows.clone(), bytes })
}

/// `gradients` is the flat buffer.
fn add_routes(
    routes: &mut Routes,
    parameter: &Parameter,
    own: &Part,
    place: &Place,
    gradients: &Tensor,
    rank: usize,
) -> Result<()> {
    for piece in &parameter.pieces {
        let is_held = piece.rank == rank;
        let rows = own.rows.start + piece.rows.start..own.rows.start + piece.rows.end;
        let held = is_held.then(|| parameter.sent()).transpose()?;
        routes.weights.push(Route { rank: piece.rank, in_slot: place.rows(&rows)?, held });
        let Some((trained, in_slot)) = parameter.trained.as_ref().zip(place.gradient.as_ref()) else { continue };
        let length = rows.len() * place.row_length;
        let dims = if parameter.info.is_matrix { (rows.len(), place.row_length) } else { (1, length) };
        let held = is_held.then(|| part(gradients, trained)?.reshape(dims)).transpose()?;
        let in_slot = in_slot.narrow(0, rows.start * place.row_length, length)?.reshape(dims)?;
        routes.gradients.push(Route { rank: piece.rank, in_slot, held });
    }
    Ok(())
}
