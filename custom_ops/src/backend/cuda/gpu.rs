//! One card: its embedded kernel modules, and launching from them.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, Mutex};

use candle_core::cuda_backend::WrapErr;
use candle_core::{Device, Error, Result, bail};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaEvent, CudaStream, result};

use super::per_device::{PerDevice, lock};
use crate::backend::architecture::{Capability, OLDEST, rebuild_advice};
use crate::profile;

/// (file stem, fat binary) for each `.cu` file; `build.rs` writes the list.
static IMAGES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

/// Set to anything but 0, it keeps a Hopper card on the kernels that every other card runs.
const PORTABLE_SWITCH: &str = "TRAIN_HYBRID_PORTABLE_KERNELS";

/// A kernel, and the shape of its launch.
pub(crate) struct Launch<'a> {
    /// The stem of its `.cu` file.
    pub module: &'static str,
    /// Its `extern "C"` name.
    pub kernel: &'a str,
    pub grid: [usize; 3],
    pub threads: usize,
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

#[derive(Default)]
struct Loaded {
    modules: HashMap<&'static str, sys::CUmodule>,
    functions: HashMap<String, Function>,
    /// The kernels that those modules mark with `STARTS_EARLY` of `early.cuh`.
    early: HashSet<String>,
    /// On one multiprocessor, by (function, threads, dynamic shared memory).
    resident_blocks: HashMap<(sys::CUfunction, usize, usize), usize>,
}

// SAFETY: module and function handles are valid on every thread that has their context bound.
unsafe impl Send for Loaded {}

#[derive(Clone, Copy)]
struct Function {
    handle: sys::CUfunction,
    parameter_bytes: usize,
    starts_early: bool,
}

pub(crate) struct Gpu {
    pub(super) stream: Arc<CudaStream>,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub max_shared_bytes: usize,
    /// Whether to use the `*_sm90.cu` kernels.
    pub hopper: bool,
    loaded: Mutex<Loaded>,
}

/// A card's compute capability and name. Asking needs no context, and so none of its memory.
fn identify(ordinal: usize) -> std::result::Result<(Capability, String), result::DriverError> {
    result::init()?;
    let card = result::device::get(i32::try_from(ordinal).unwrap_or(i32::MAX))?;
    // SAFETY: the driver has just given out this handle.
    let attribute = |attribute| unsafe { result::device::get_attribute(card, attribute) };
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(((10 * major + minor) as Capability, result::device::get_name(card)?))
}

pub(crate) fn check_build(ordinal: usize) -> Result<()> {
    // Opening the card reports why it cannot be reached.
    let Ok((capability, name)) = identify(ordinal) else { return Ok(()) };
    match rebuild_advice(env!("BUILT_FOR_COMPUTE_CAP"), capability, &name) {
        Some(advice) => Err(Error::msg(advice)),
        None => Ok(()),
    }
}

pub(crate) fn open(ordinal: usize) -> Result<Device> {
    let device = Device::new_cuda_with_stream(ordinal)?;
    // SAFETY: all work on this device goes through its one stream, which orders it.
    unsafe { device.as_cuda_device()?.disable_event_tracking() };
    Ok(device)
}

fn early_kernels(module: sys::CUmodule) -> Result<Vec<String>> {
    let mut early = Vec::new();
    // SAFETY: the module is loaded, the list has room for `count` handles, and a name lives as long as its module.
    unsafe {
        let mut count = 0;
        sys::cuModuleGetFunctionCount(&mut count, module).result().w()?;
        let mut functions = vec![std::ptr::null_mut(); count as usize];
        sys::cuModuleEnumerateFunctions(functions.as_mut_ptr(), count, module).result().w()?;
        for function in functions {
            let mut name = std::ptr::null();
            sys::cuFuncGetName(&mut name, function).result().w()?;
            early.extend(CStr::from_ptr(name).to_string_lossy().strip_suffix("_starts_early").map(str::to_owned));
        }
    }
    Ok(early)
}

impl Gpu {
    /// Made on first use, and kept until the process ends. Also binds the card's context to this thread.
    pub fn of(device: &Device) -> Result<&'static Self> {
        static GPUS: PerDevice<Gpu> = PerDevice::new();
        let stream = device.as_cuda_device()?.cuda_stream();
        stream.context().bind_to_thread().w()?;
        GPUS.get(device, || Self::new(&stream))
    }

    fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        let context = stream.context();
        let (capability, name) = identify(context.ordinal()).w()?;
        if capability < OLDEST {
            let (major, minor) = (capability / 10, capability % 10);
            bail!("the CUDA kernels need compute capability 8.0 or later, and this {name} has {major}.{minor}");
        }
        check_build(context.ordinal())?;
        let count = |attribute| context.attribute(attribute).w().map(|value| value as usize);
        Ok(Self {
            multiprocessors: count(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            max_shared_bytes: count(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            hopper: capability == 90 && std::env::var_os(PORTABLE_SWITCH).is_none_or(|value| value == "0"),
            stream: stream.clone(),
            loaded: Mutex::default(),
        })
    }

    /// Queues a kernel whose one argument is a struct, passed by value. An empty grid does nothing. A kernel that
    /// `early.cuh` marks may start while earlier ones run.
    ///
    /// # Safety
    /// `P` must be `repr(C)` and laid out as the kernel's struct (only the sizes are compared), and the kernel must
    /// stay inside the buffers that it points to.
    pub unsafe fn launch<P>(&self, launch: Launch, parameters: &P) -> Result<()> {
        // SAFETY: as the caller promises.
        unsafe { self.launch_overlapping(launch, parameters, false) }
    }

    /// As [`Self::launch`]. If `early` (only on Hopper), the kernel may start as soon as every block of the one before
    /// it has called `let_next_kernel_start`.
    ///
    /// # Safety
    /// An early kernel must also call `await_last_kernel`, and before that touch nothing that the last one writes, nor
    /// write what it reads.
    pub unsafe fn launch_overlapping<P>(&self, launch: Launch, parameters: &P, early: bool) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let function = self.function(&launch)?;
        if function.parameter_bytes != size_of::<P>() {
            bail!("{} takes {} bytes of arguments, not {}", launch.kernel, function.parameter_bytes, size_of::<P>());
        }
        let [Ok(x), Ok(y), Ok(z)] = launch.grid.map(u32::try_from) else {
            bail!("{}: the grid {:?} is too large", launch.kernel, launch.grid)
        };
        // SAFETY: zeros are a valid attribute, the one that does nothing.
        let mut overlap: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: (early || function.starts_early).into(),
        };
        let mut arguments = [std::ptr::from_ref(parameters).cast_mut().cast::<c_void>()];
        self.profiled(launch.kernel, || {
            // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
            unsafe { sys::cuLaunchKernelEx(&config, function.handle, arguments.as_mut_ptr(), std::ptr::null_mut()) }
                .result()
                .map_err(|error| Error::msg(format!("cannot launch {}: {error}", launch.kernel)))
        })
    }

    /// How many blocks of this launch the whole card runs at once; `launch.grid` is not read.
    pub fn resident_blocks(&self, launch: &Launch) -> Result<usize> {
        let handle = self.function(launch)?.handle;
        let key = (handle, launch.threads, launch.shared_bytes);
        let known = &mut lock(&self.loaded).resident_blocks;
        if let Some(blocks) = known.get(&key) {
            return Ok(blocks * self.multiprocessors);
        }
        let threads = launch.threads as i32;
        // SAFETY: the handle is a loaded function's.
        let blocks =
            unsafe { result::occupancy::max_active_block_per_multiprocessor(handle, threads, launch.shared_bytes) };
        Ok(*known.entry(key).or_insert(blocks.w()?.max(1) as usize) * self.multiprocessors)
    }

    fn function(&self, &Launch { module, kernel, .. }: &Launch) -> Result<Function> {
        let mut loaded = lock(&self.loaded);
        if let Some(&function) = loaded.functions.get(kernel) {
            return Ok(function);
        }
        if !loaded.modules.contains_key(module) {
            let Some((_, image)) = IMAGES.iter().find(|(name, _)| *name == module) else { bail!("no {module}.cu") };
            // The driver reads the image's header as 8-byte words, and `include_bytes!` does not align it.
            let mut aligned = vec![0u64; image.len().div_ceil(8)];
            bytemuck::cast_slice_mut(&mut aligned)[..image.len()].copy_from_slice(image);
            // SAFETY: the image is a whole fat binary. It is never freed, as the driver may load from it lazily.
            let handle = unsafe { result::module::load_data(aligned.leak().as_ptr().cast()) }.map_err(|error| {
                Error::msg(format!(
                    "cannot load the {module} kernels ({error}): rebuild with this card's CUDA_COMPUTE_CAP, and a \
                     CUDA toolkit that is no newer than the driver"
                ))
            })?;
            if self.hopper {
                loaded.early.extend(early_kernels(handle)?);
            }
            loaded.modules.insert(module, handle);
        }
        let name = CString::new(kernel).map_err(Error::wrap)?;
        // SAFETY: the module stays loaded, the handle comes from it, and the out-pointers are to locals.
        let function = unsafe {
            use sys::CUfunction_attribute::*;
            let handle = result::module::get_function(loaded.modules[module], name)
                .map_err(|error| Error::msg(format!("no kernel {kernel} in {module}.cu: {error}")))?;
            let fixed = result::function::get_function_attribute(handle, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES).w()?;
            let dynamic = self.max_shared_bytes as i32 - fixed;
            result::function::set_function_attribute(handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
                .w()?;
            let (mut offset, mut parameter_bytes) = (0, 0);
            sys::cuFuncGetParamInfo(handle, 0, &mut offset, &mut parameter_bytes).result().w()?;
            Function { handle, parameter_bytes, starts_early: loaded.early.contains(kernel) }
        };
        loaded.functions.insert(kernel.to_owned(), function);
        Ok(function)
    }

    pub(in crate::backend) fn mark(&self) -> Result<CudaEvent> {
        self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT)).w()
    }

    pub(super) fn profiled(&self, name: &str, queue: impl FnOnce() -> Result<()>) -> Result<()> {
        if !profile::is_recording() {
            return queue();
        }
        let (start, (), end) = (self.mark()?, queue()?, self.mark()?);
        profile::add(name, Box::new(move || start.elapsed_ms(&end).w().map(f64::from)));
        Ok(())
    }

    pub(in crate::backend) fn name(&self) -> Result<String> {
        self.stream.context().name().w()
    }
}
