//! How work is shared out: the calling thread and as much of rayon's pool as the work pays for.
//!
//! Which thread runs a task never changes a result. Sums across tasks go over blocks that depend on the shape alone,
//! and are added up in order.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::scratch::LINE;
use super::{Level, Matrix, Row, Scratch, rows, vectorized};
use crate::backend::poison::is_poisoned;

/// The multiply-adds that pay for one more thread: about 10 microseconds.
const WORK_PER_THREAD: usize = 1 << 19;
/// What one element of a row-wise kernel costs, in multiply-adds of a product.
const WORK_PER_ELEMENT: usize = 24;
/// How long the caller polls for the other threads' last tasks before it sleeps; waking up again costs about as much.
const POLL: Duration = Duration::from_micros(200);
/// How long [`with_threads_awake`] has an idle thread wait for the next kernel.
const LINGER: Duration = Duration::from_micros(500);

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
    static PRETENDED_THREADS: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Runs `work` with even the smallest kernel shared out between `threads`, as large inputs are on a large machine.
pub(crate) fn as_if_on_threads<T>(threads: usize, work: impl FnOnce() -> T) -> T {
    let outer = PRETENDED_THREADS.replace(Some(threads));
    let result = work();
    PRETENDED_THREADS.set(outer);
    result
}

/// Makes the calling thread one of the threads of rayon's global pool, if that pool has not started yet.
///
/// A caller from outside works beside a full pool, and the one thread too many costs several context switches for
/// each kernel. This holds for the whole process, so it is for a program to call; no op does.
pub fn join_thread_pool() {
    let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let threads = asked.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    // A pool of only the caller would serve no other thread while the caller waits for that thread.
    if threads > 1 {
        _ = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build_global();
    }
}

/// Runs `kernels`, while the threads that `work` multiply-adds get poll for their next task instead of sleeping.
///
/// A decoding step is hundreds of kernels, each about as short as it takes to wake a thread.
pub fn with_threads_awake<T>(work: usize, kernels: impl FnOnce() -> T) -> T {
    let running = Arc::new(());
    let caller = std::thread::current().id();
    for _ in 1..threads_for(work) {
        let running = Arc::downgrade(&running);
        rayon::spawn(move || {
            let mut last_task = Instant::now();
            // The caller may take this job itself while it waits for a kernel.
            while running.strong_count() > 0 && last_task.elapsed() < LINGER && std::thread::current().id() != caller {
                match rayon::yield_now() {
                    Some(rayon::Yield::Executed) => last_task = Instant::now(),
                    _ => std::thread::yield_now(),
                }
            }
        });
    }
    kernels()
}

/// The threads that `work` multiply-adds get.
pub(crate) fn threads_for(work: usize) -> usize {
    PRETENDED_THREADS.get().unwrap_or_else(|| match work / WORK_PER_THREAD {
        0 | 1 => 1,
        useful => useful.min(rayon::current_num_threads()),
    })
}

/// Runs `task` for each index below `tasks`, lowest first. `work` is their total cost in multiply-adds.
pub(crate) fn parallel(tasks: usize, work: usize, task: &(dyn Fn(usize, &Scratch) + Sync)) {
    let (level, poisoned) = (Level::current(), is_poisoned());
    let (next, busy) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let drain = || {
        busy.fetch_add(1, Ordering::Relaxed);
        let (mut scratch, _denormals) = (SCRATCH.take(), FlushDenormals::new());
        level.force(|| {
            while let Some(index) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < tasks) {
                scratch.reset(poisoned);
                task(index, &scratch);
            }
        });
        SCRATCH.set(scratch);
        busy.fetch_sub(1, Ordering::Relaxed);
    };
    let threads = threads_for(work).min(tasks);
    if threads <= 1 {
        return drain();
    }
    rayon::in_place_scope(|scope| {
        (1..threads).for_each(|_| scope.spawn(|_| drain()));
        drain();
        let start = Instant::now();
        while busy.load(Ordering::Relaxed) > 0 && start.elapsed() < POLL {
            std::thread::yield_now();
        }
    });
}

/// The `index`th run of `size` in `0..end`; empty past the last.
pub(crate) fn nth(index: usize, size: usize, end: usize) -> Range<usize> {
    end.min(index * size)..end.min((index + 1) * size)
}

/// The size of a row-wise job.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub rows: usize,
    /// What a row costs, counted in elements of vector code.
    pub elements: usize,
}

impl From<Matrix<'_>> for Extent {
    fn from(matrix: Matrix) -> Self {
        Self { rows: matrix.height(), elements: matrix.width() }
    }
}

impl Extent {
    /// Rows in a block: enough to hide the cost of a task, and at most 256 blocks.
    fn block_height(self) -> usize {
        (16384 / self.elements.max(1)).max(self.rows.div_ceil(256)).max(1)
    }

    fn in_blocks(self, height: usize, task: &(dyn Fn(usize, Range<usize>, &Scratch) + Sync)) {
        let work = (self.rows * self.elements).saturating_mul(WORK_PER_ELEMENT);
        parallel(self.rows.div_ceil(height), work, &|block, scratch| {
            task(block, nth(block, height, self.rows), scratch);
        });
    }
}

/// Runs `task` on blocks that cover the rows of `extent`.
pub(crate) fn for_row_blocks(extent: impl Into<Extent>, task: &(dyn Fn(Range<usize>, &Scratch) + Sync)) {
    let extent = extent.into();
    extent.in_blocks(extent.block_height(), &|_, rows, scratch| task(rows, scratch));
}

/// Like [`for_row_blocks`], for tasks that also add to `length` sums, which start at zero. Returns the totals.
pub(crate) fn sum_row_blocks(
    extent: impl Into<Extent>,
    length: usize,
    task: &(dyn Fn(Range<usize>, Row, &Scratch) + Sync),
) -> Vec<f32> {
    let extent = extent.into();
    let height = extent.block_height().max(64);
    let (blocks, stride) = (extent.rows.div_ceil(height), length.next_multiple_of(LINE));
    let cells = vec![Cell::new(0.0); blocks * stride];
    let partial = Matrix::over(&cells, blocks, length, stride);
    extent.in_blocks(height, &|block, rows, scratch| {
        // Summing in the thread's own buffer keeps two cores from trading a cache line on every row.
        let sums = scratch.matrix(1, length);
        sums.fill(0.0);
        task(rows, sums.row(0), scratch);
        rows::copy(partial.band(block, 1), sums);
    });
    let totals = vec![Cell::new(0.0); length];
    vectorized!(|simd| for block in 0..blocks {
        rows::add(simd, &totals, 1.0, partial.row(block));
    });
    totals.into_iter().map(Cell::into_inner).collect()
}

/// While it lives, this thread takes numbers under 1e-38 as zero. Strong decays, sharp softmaxes and idle AdamW
/// moments all produce them, and an x86 processor may spend a hundred cycles on each. Arm pays nothing.
struct FlushDenormals {
    #[cfg(target_arch = "x86_64")]
    outer: u32,
}

#[cfg(not(target_arch = "x86_64"))]
impl FlushDenormals {
    fn new() -> Self {
        Self {}
    }
}

#[cfg(target_arch = "x86_64")]
impl FlushDenormals {
    fn new() -> Self {
        const FLUSH_RESULTS_AND_INPUTS: u32 = 1 << 15 | 1 << 6;
        let mut outer = 0;
        // SAFETY: writes the control register to a local.
        unsafe { std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut outer, options(nostack)) };
        Self::set(outer | FLUSH_RESULTS_AND_INPUTS);
        Self { outer }
    }

    fn set(control: u32) {
        // SAFETY: the compiler assumes the default mode, so a value that it folds may keep a denormal that the
        // processor would flush. No address or length in a task depends on a float, and `drop` restores the mode.
        unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const control, options(nostack)) };
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for FlushDenormals {
    fn drop(&mut self) {
        Self::set(self.outer);
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::hint::black_box;

    #[test]
    fn denormals_are_flushed_in_tasks_and_nowhere_else() {
        let denormal_bits = || black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
        super::as_if_on_threads(3, || super::parallel(8, 0, &|_, _| assert_eq!(denormal_bits(), 0)));
        assert_ne!(denormal_bits(), 0);
        assert!(!rayon::broadcast(|_| denormal_bits()).contains(&0));
    }
}
