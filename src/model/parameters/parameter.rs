//! One named parameter: the rows of it that this rank holds, and reading and writing them.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Tensor};
use hybrid_ops::backend;

use super::flat::Values;
use super::peers::{Collective, CollectiveKind, Peers, Request};
use crate::error::{Result, bad_input, failure};
use crate::model::compute::Compute;
use crate::model::declaration::ParameterInfo;
use crate::model::quantised::QuantisedMatrix;

/// The most elements that a read fetches from another rank at once.
const FETCHED_ELEMENTS: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Parameter {
    pub info: ParameterInfo,
    /// If it is trainable: the place of the held rows in the `FlatBuffers`. That is empty if this rank holds none.
    pub trained: Option<Range<usize>>,
    /// In a sharded model, who holds which rows. A rank has at most one piece.
    pub pieces: Vec<Piece>,
    pub(super) held: Range<usize>,
    /// Of the held rows.
    pub(super) store: Store,
    pub(super) home: Arc<Home>,
    /// In the list of the model that `home` belongs to.
    pub(super) index: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub rank: usize,
    pub rows: Range<usize>,
}

#[derive(Clone)]
pub(super) enum Store {
    Dense {
        /// Flat. What kernels read, or in a sharded model what is sent for them to read.
        value: Tensor,
        /// Its full precision, if that lies elsewhere: the master weights, or for a frozen matrix a copy on the host.
        exact: Option<Values>,
    },
    /// A frozen matrix whose rows are apart, with adapters between them. Never in a sharded model.
    Joined(Tensor),
    Quantised {
        /// Its whole stack. In a sharded model, that is the place to which the stack is gathered.
        matrix: Arc<QuantisedMatrix>,
        /// Its rows there.
        rows: Range<usize>,
        /// In a sharded model: the bytes of the held rows, as a matrix.
        bytes: Option<Tensor>,
    },
}

/// What the parameters of one model have in common.
pub(super) struct Home {
    pub compute: Compute,
    pub peers: Option<Arc<dyn Peers>>,
    /// The model's number among `peers`.
    pub server: OnceLock<usize>,
    /// Counts the changes of the weights.
    pub version: AtomicU64,
}

impl Home {
    pub fn request(&self, request: &Request) -> Result<&dyn Peers> {
        let (Some(peers), Some(&server)) = (&self.peers, self.server.get()) else {
            return Err(failure!("the model is not sharded"));
        };
        peers.request(server, request).map(|()| &**peers)
    }

    pub fn before_change(&self) -> Result<()> {
        self.version.fetch_add(1, Ordering::Relaxed);
        self.peers.as_ref().map_or(Ok(()), |peers| peers.finish())
    }
}

impl Parameter {
    /// All of them, unless the model is sharded. Then they may be none.
    pub(crate) fn held_rows(&self) -> Range<usize> {
        self.held.clone()
    }

    pub(crate) fn row_length(&self) -> usize {
        self.info.shape[1..].iter().product()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.home.compute.device
    }

    /// Where some of the held rows lie among them.
    fn span(&self, rows: &Range<usize>) -> Range<usize> {
        (rows.start - self.held.start) * self.row_length()..(rows.end - self.held.start) * self.row_length()
    }

    /// A copy on the CPU, in full precision.
    ///
    /// One rank may ask alone: the others send their rows while they wait for the group's next message.
    pub(crate) fn get(&self) -> Result<Tensor> {
        let wide = self.home.compute.wide();
        let shape = self.info.shape.as_slice();
        if self.held.len() == shape[0] {
            return Ok(self.exact(&self.held)?.read()?.to_dtype(wide)?.reshape(shape)?);
        }
        let whole = backend::empty(&[self.info.elements()], wide, &Device::Cpu)?;
        let rows_at_once = (FETCHED_ELEMENTS / self.row_length()).max(1);
        for piece in &self.pieces {
            for first in piece.rows.clone().step_by(rows_at_once) {
                let rows = first..piece.rows.end.min(first + rows_at_once);
                let values = if piece.rows == self.held {
                    self.exact(&rows)?.read()?
                } else {
                    let peers = self.home.request(&Request::Read { parameter: self.index, rows: rows.clone() })?;
                    backend::download(&self.broadcast(&rows, peers)?)?
                };
                backend::assign(&whole.narrow(0, first * self.row_length(), values.elem_count())?, &values)?;
            }
        }
        Ok(whole.reshape(shape)?)
    }

    /// Held rows, as exactly as they are known.
    fn exact(&self, rows: &Range<usize>) -> Result<Values> {
        Ok(match &self.store {
            Store::Dense { exact: Some(exact), .. } => exact.part(&self.span(rows))?,
            Store::Dense { value, .. } => Values::InTensor(value.clone()).part(&self.span(rows))?,
            Store::Joined(matrix) => Values::InTensor(matrix.narrow(0, rows.start, rows.len())?.flatten_all()?),
            Store::Quantised { matrix, rows: in_stack, bytes } => {
                let wanted = in_stack.start + rows.start..in_stack.start + rows.end;
                let values = match bytes {
                    None => matrix.expanded_rows(&wanted, DType::F32)?,
                    // A row's place in its stack says which scales it has.
                    Some(bytes) => {
                        let stack = backend::zeros(&[wanted.end, bytes.dim(1)?], DType::U8, self.device())?;
                        let own = bytes.narrow(0, rows.start - self.held.start, rows.len())?;
                        backend::assign(&stack.narrow(0, wanted.start, wanted.len())?, &own)?;
                        matrix.over(stack).expanded_rows(&wanted, DType::F32)?
                    }
                };
                Values::InTensor(values.flatten_all()?)
            }
        })
    }

    /// The transfer of a [`Request::Read`]. All ranks get the values, on their device.
    pub(super) fn broadcast(&self, rows: &Range<usize>, peers: &dyn Peers) -> Result<Tensor> {
        let piece = self.pieces.iter().find(|piece| piece.rows.contains(&rows.start));
        let root = piece.ok_or_else(|| failure!("`{}` has no row {}", self.info.name, rows.start))?.rank;
        let values = backend::empty(&[rows.len() * self.row_length()], self.home.compute.wide(), self.device())?;
        if root == peers.rank() {
            self.exact(rows)?.copy_to(&values)?;
        }
        peers.start(&[Collective { kind: CollectiveKind::Broadcast, values: values.clone(), root }])?;
        peers.finish().map(|()| values)
    }

    /// Every rank calls this before any sets rows, even one that holds none: what it has gathered is then out of date.
    pub(in crate::model) fn before_change(&self) -> Result<()> {
        self.home.before_change()
    }

    /// Overwrites held rows, from `first_row` on. `values` may have any float type, and lie on the CPU or on the device.
    pub(in crate::model) fn set_rows(&self, first_row: usize, values: &Tensor) -> Result<()> {
        let rows = first_row..first_row + values.dim(0)?;
        if rows.start < self.held.start || rows.end > self.held.end {
            return Err(failure!("this rank does not hold the rows {rows:?} of `{}`", self.info.name));
        }
        match &self.store {
            Store::Dense { value, exact } => {
                let span = self.span(&rows);
                backend::assign(&value.narrow(0, span.start, span.len())?, values)?;
                exact.as_ref().map_or(Ok(()), |exact| exact.part(&span)?.write(values))?;
            }
            Store::Joined(matrix) => {
                // Only a contiguous target takes the fast way from the host.
                let staged = backend::empty(&[rows.len(), self.row_length()], matrix.dtype(), self.device())?;
                backend::assign(&staged, values)?;
                backend::assign(&matrix.narrow(0, rows.start, rows.len())?, &staged)?;
            }
            Store::Quantised { matrix, rows: in_stack, bytes: None } => {
                matrix.set_rows(&(in_stack.start + rows.start..in_stack.start + rows.end), values)?;
            }
            Store::Quantised { matrix, rows: in_stack, bytes: Some(bytes) } => {
                let encoded = matrix.encode(in_stack.start + rows.start, values)?;
                backend::assign(&bytes.narrow(0, rows.start - self.held.start, rows.len())?, &encoded)?;
            }
        }
        Ok(())
    }

    /// Its matrix and its rows there, if it is quantised.
    pub(in crate::model) fn quantised(&self) -> Option<(&QuantisedMatrix, Range<usize>)> {
        if let Store::Quantised { matrix, rows, .. } = &self.store { Some((matrix, rows.clone())) } else { None }
    }

    /// The held rows, flat, as they are sent to the other ranks.
    pub(super) fn sent(&self) -> Result<Tensor> {
        match &self.store {
            Store::Dense { value, .. } => Ok(value.clone()),
            Store::Quantised { bytes: Some(bytes), .. } => Ok(bytes.flatten_all()?),
            Store::Joined(_) | Store::Quantised { .. } => Err(failure!("`{}` is not sharded", self.info.name)),
        }
    }

    /// Kernels read a vector's master weights. If those are offloaded, they read this flat copy, which each update
    /// must write.
    pub(crate) fn copy_of_masters(&self) -> Option<&Tensor> {
        match &self.store {
            Store::Dense { value, exact: Some(Values::Offloaded(_)) } if !self.info.is_matrix => Some(value),
            _ => None,
        }
    }

    /// Its held rows in a buffer that is laid out as the `FlatBuffers` are.
    pub(crate) fn within(&self, buffer: &Tensor) -> Result<Tensor> {
        let range = self.trained.as_ref().ok_or_else(|| bad_input!("`{}` is frozen", self.info.name))?;
        let dims = [&[self.held.len()], &self.info.shape[1..]].concat();
        Ok(buffer.narrow(0, range.start, range.len())?.reshape(dims)?)
    }
}
