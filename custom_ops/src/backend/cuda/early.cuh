// Kernels that start early: programmatic dependent launch, on Hopper.
//
// `Gpu::launch` lets a kernel that is named in STARTS_EARLY start while earlier ones still run, which hides its launch.
// Each of its threads must call `await_earlier_kernels` before it returns, and before it writes any memory, or
// reads any that an earlier kernel may write. Any number of those may still be running.
#pragma once

#if __CUDA_ARCH__ >= 900
// The mark is an empty kernel, since the driver can list those of a module.
#define STARTS_EARLY(kernel) extern "C" __global__ void kernel##_starts_early() {}
#define ON_HOPPER(instruction) asm volatile(instruction ::: "memory")
#else
#define STARTS_EARLY(kernel)
#define ON_HOPPER(instruction)
#endif

// For a short kernel. The next one starts at once too, so that a product can fetch its weights meanwhile.
__device__ __forceinline__ void await_earlier_kernels() {
    ON_HOPPER("griddepcontrol.launch_dependents;");
    ON_HOPPER("griddepcontrol.wait;");
}

// For a kernel that fills the card. The next one is held back until this one runs.
__device__ __forceinline__ void await_earlier_kernels_alone() {
    ON_HOPPER("griddepcontrol.wait;");
    ON_HOPPER("griddepcontrol.launch_dependents;");
}
