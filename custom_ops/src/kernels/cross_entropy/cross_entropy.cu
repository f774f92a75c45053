#include "row.cuh"

PACKED_KERNEL(cross_entropy, Arguments, (MAX_THREADS, 2), cross_entropy)
