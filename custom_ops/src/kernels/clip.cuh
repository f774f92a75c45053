// What every optimizer multiplies the gradients by, as clip.rs defines it.
#pragma once

__device__ __forceinline__ float clip_factor(float norm, float clip, float eps) {
    return clip > 0 ? fminf(1.0f, clip / (norm + eps)) : 1.0f;
}
