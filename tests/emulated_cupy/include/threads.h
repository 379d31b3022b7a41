// What kernels and the launcher share: CUDA's thread indices, and its barriers.
#pragma once
#include <cstdint>

struct Index {
  unsigned x, y, z;
};

constexpr int warpSize = 32;
constexpr int MOST_THREADS = 1024;  // in a block

// Runs a kernel for the thread that threadIdx and blockIdx name.
using Kernel = void (*)(void** arguments);

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern uint64_t shuffled[MOST_THREADS];  // what each thread offers to its warp

void wait_for_warp();
void wait_for_block();

// The ways to run a launch, fastest first. Only the last allows barriers.
void run_alone(Kernel kernel, void** arguments);
void run_in_turn(Kernel kernel, void** arguments);
void run_interleaved(Kernel kernel, void** arguments);
}
