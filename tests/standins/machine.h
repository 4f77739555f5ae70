// What machine.cpp offers to kernels and to PyTorch.
#pragma once
#include <cstddef>

constexpr int PINNED = 9;
struct Index3 { unsigned x, y, z; };

// machine.py has the same fields, and says what they mean.
struct State { long waits, allocations, contexts, last_blocks, dry; };

extern "C" {
extern State state;
extern Index3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
int current_device();
void set_device(int device, int makes_context);
void* device_malloc(size_t bytes);
void device_free(void* address);
void* pinned_malloc(size_t bytes);
int device_of(const void* address);  // or PINNED, or -1
}
