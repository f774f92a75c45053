//! Capturing work as a CUDA graph, whose launch costs the host as much as one kernel's.
//!
//! A graph holds addresses, so the work's temporary tensors must stay put. Their places come from a run before the
//! capture: the allocator gave two tensors the same address only if the first was gone, so the same layout in an arena
//! is just as safe, and as small.

use std::cell::RefCell;

use candle_core::cuda_backend::WrapErr;
use candle_core::{DType, Device, Result, Tensor, bail};
use cudarc::driver::sys::{self, CUgraphNodeType as NodeType};
use cudarc::driver::{DriverError, result};

use super::{Gpu, Pointer, pool};

/// One call of [`empty`].
pub(crate) struct Allocation {
    dims: Vec<usize>,
    dtype: DType,
    address: usize,
}

impl Allocation {
    fn elements(&self) -> usize {
        self.dims.iter().product()
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.dims == other.dims && self.dtype == other.dtype
    }
}

#[derive(Default)]
enum Allocator {
    #[default]
    Plain,
    Noting(Vec<Allocation>),
    /// During a capture: the arena's views, and how many have been handed out.
    Serving(Vec<Tensor>, usize),
}

thread_local! {
    static ALLOCATOR: RefCell<Allocator> = RefCell::default();
}

pub(crate) fn empty(dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let allocate = || pool::allocate(dims, dtype, device);
    ALLOCATOR.with_borrow_mut(|allocator| match allocator {
        Allocator::Plain => allocate(),
        Allocator::Noting(allocations) => {
            let tensor = allocate()?;
            allocations.push(Allocation { dims: dims.to_vec(), dtype, address: Pointer::to(&tensor)?.0 as usize });
            Ok(tensor)
        }
        Allocator::Serving(views, served) => match views.get(*served) {
            Some(view) if view.dims() == dims && view.dtype() == dtype => {
                *served += 1;
                Ok(view.clone())
            }
            _ => bail!("its tensors change from run to run"),
        },
    })
}

pub(crate) fn is_capturing() -> bool {
    ALLOCATOR.with_borrow(|allocator| matches!(allocator, Allocator::Serving(..)))
}

/// Whether a graph is being captured, and `tensor` is none of those that its work has allocated.
pub(crate) fn predates_capture(tensor: &Tensor) -> Result<bool> {
    let address = Pointer::to(tensor)?.0;
    ALLOCATOR.with_borrow(|allocator| {
        let Allocator::Serving(views, served) = allocator else { return Ok(false) };
        for view in views.iter().take(*served).filter(|view| view.dtype() == tensor.dtype()) {
            let start = Pointer::to(view)?.0;
            if (start..start + (view.elem_count() * view.dtype().size_in_bytes()) as u64).contains(&address) {
                return Ok(false);
            }
        }
        Ok(true)
    })
}

/// Runs `work`, and lists what it allocated.
pub(crate) fn noting_allocations<T>(work: impl FnOnce() -> T) -> (T, Vec<Allocation>) {
    ALLOCATOR.set(Allocator::Noting(Vec::new()));
    let result = work();
    match ALLOCATOR.take() {
        Allocator::Noting(allocations) => (result, allocations),
        _ => (result, Vec::new()),
    }
}

/// A view for each allocation, in one buffer for each type. Views overlap as the allocations did, and the gaps between
/// them are closed.
fn arena(allocations: &[Allocation], device: &Device) -> Result<Vec<Tensor>> {
    /// The allocator's own alignment, which cuBLASLt's choices depend on.
    const ALIGNMENT: usize = 256;
    let mut order = Vec::from_iter(allocations.iter().enumerate());
    order.sort_by_key(|(_, allocation)| (allocation.dtype.as_str(), allocation.address));
    let mut views = Vec::new();
    for of_one_type in order.chunk_by(|(_, one), (_, next)| one.dtype == next.dtype) {
        let dtype = of_one_type[0].1.dtype;
        let size = dtype.size_in_bytes();
        let mut end = 0;
        let mut gaps = 0;
        let mut offsets = Vec::new();
        for (_, allocation) in of_one_type {
            gaps += allocation.address.saturating_sub(end) / ALIGNMENT * ALIGNMENT;
            offsets.push((allocation.address - gaps) / size);
            end = end.max(allocation.address + allocation.elements() * size);
        }
        let buffer = empty(&[((end - gaps) / size).max(1)], dtype, device)?;
        for (&(index, allocation), offset) in of_one_type.iter().zip(offsets) {
            views.push((index, buffer.narrow(0, offset, allocation.elements())?.reshape(allocation.dims.as_slice())?));
        }
    }
    views.sort_by_key(|&(index, _)| index);
    Ok(views.into_iter().map(|(_, view)| view).collect())
}

/// The nodes that a capture recorded.
struct Recording(sys::CUgraph);

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: this owns the graph, and an instance does not need it.
        let _ = unsafe { result::graph::destroy(self.0) };
    }
}

impl Recording {
    /// Whether a node reads or writes the host's memory, which a replay would find gone.
    fn involves_the_host(&self) -> std::result::Result<bool, DriverError> {
        let mut count = 0;
        // SAFETY: the graph is live, the list has room for `count` nodes, and zeros are a valid description of a copy's
        // sizes; its two enums are written before they are read.
        unsafe {
            sys::cuGraphGetNodes(self.0, std::ptr::null_mut(), &mut count).result()?;
            let mut nodes = vec![std::ptr::null_mut(); count];
            sys::cuGraphGetNodes(self.0, nodes.as_mut_ptr(), &mut count).result()?;
            for node in nodes {
                let mut kind = NodeType::CU_GRAPH_NODE_TYPE_EMPTY;
                sys::cuGraphNodeGetType(node, &mut kind).result()?;
                if kind == NodeType::CU_GRAPH_NODE_TYPE_MEMCPY {
                    let mut copy = std::mem::MaybeUninit::<sys::CUDA_MEMCPY3D>::zeroed();
                    sys::cuGraphMemcpyNodeGetParams(node, copy.as_mut_ptr()).result()?;
                    let copy = copy.assume_init();
                    if [copy.srcMemoryType, copy.dstMemoryType].contains(&sys::CUmemorytype::CU_MEMORYTYPE_HOST) {
                        return Ok(true);
                    }
                }
            }
        }
        Ok(false)
    }
}

pub(crate) struct Graph {
    instance: sys::CUgraphExec,
    device: Device,
    _arena: Vec<Tensor>,
}

// SAFETY: an instance belongs to no thread, and `launch` needs it exclusively.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this owns the instance, and the driver frees it only once its launches have ended.
        let _ = unsafe { result::graph::exec_destroy(self.instance) };
    }
}

impl Graph {
    /// Records what `work` queues, and runs none of it. `allocations` are from an earlier run of the same work.
    pub fn capture<T>(
        device: &Device,
        allocations: &[Allocation],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(Self, T)> {
        let stream = Gpu::of(device)?.stream.cu_stream();
        let views = arena(allocations, device)?;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, and its capture ends below whatever `work` returns.
        unsafe { result::stream::begin_capture(stream, mode) }.w()?;
        ALLOCATOR.set(Allocator::Serving(views.clone(), 0));
        let output = work();
        ALLOCATOR.take();
        // SAFETY: this thread began the capture.
        let recording = unsafe { result::stream::end_capture(stream) }.map(Recording);
        let output = output?;
        let recording = recording.w()?;
        if recording.involves_the_host().w()? {
            bail!("it copies to or from the host");
        }
        let mut instance = std::ptr::null_mut();
        // SAFETY: the graph is live, and the out-pointer is to a local.
        unsafe { sys::cuGraphInstantiateWithFlags(&mut instance, recording.0, 0) }.result().w()?;
        Ok((Self { instance, device: device.clone(), _arena: views }, output))
    }

    /// # Safety
    /// Every tensor from outside that the work used must still be alive.
    pub unsafe fn launch(&mut self) -> Result<()> {
        // SAFETY: the arena is kept here, and the caller vouches for the rest.
        unsafe { result::graph::launch(self.instance, Gpu::of(&self.device)?.stream.cu_stream()) }.w()
    }
}

/// Writes over the start of a small u32 table, whose address a graph may hold.
pub(crate) fn overwrite(table: &Tensor, values: &[u32]) -> Result<()> {
    if table.dtype() != DType::U32 || !table.is_contiguous() || table.elem_count() < values.len() {
        bail!("{} integers do not fit the table {table:?}", values.len());
    }
    if is_capturing() {
        bail!("it writes a table from the host");
    }
    let stream = Gpu::of(table.device())?.stream.cu_stream();
    // SAFETY: the table has the room, and the driver has read memory that is not pinned by the time it returns.
    unsafe { result::memcpy_htod_async(Pointer::to(table)?.0, values, stream) }.w()
}
