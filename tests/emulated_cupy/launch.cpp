// Runs the threads of a kernel launch on one CPU thread.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <string>

#include "threads.h"

// Saves the registers that a function must preserve on this stack, stores the stack
// pointer in `*from`, and resumes what was left in the same way on the stack `to`.
// swapcontext would do, but it makes a system call each time.
extern "C" void switch_stacks(void** from, void* to);
constexpr int SAVED_REGISTERS = 6;
asm(R"(
  .text
  .globl switch_stacks
  .hidden switch_stacks
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

enum class State { READY, AT_BLOCK_BARRIER, FINISHED };

// A thread of a kernel with barriers. It has its own stack, so it can be suspended.
struct Fibre {
  // The odd size keeps the tops of the stacks out of each other's cache sets.
  alignas(64) char stack[16384 + 128];
  void* stack_pointer;
  State state;
};

Fibre fibres[MOST_THREADS];
void* scheduler_stack;
Kernel running_kernel;
void** running_arguments;

void suspend(State state) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.state = state;
  switch_stacks(&fibre.stack_pointer, scheduler_stack);
}

void run_fibre() {
  running_kernel(running_arguments);
  suspend(State::FINISHED);
}

// Lays out the stack so that switch_stacks returns into run_fibre. One more slot stands
// for that function's return address, which gives the alignment that it expects.
void reset(Fibre& fibre) {
  void** slots = reinterpret_cast<void**>(std::end(fibre.stack)) - SAVED_REGISTERS - 2;
  slots[SAVED_REGISTERS] = reinterpret_cast<void*>(run_fibre);
  fibre.stack_pointer = slots;
  fibre.state = State::READY;
}

// Each round takes every thread of the warp to its next barrier, so a round is itself
// the warp's barrier. It ends when all have finished or wait for the block.
void run_warp(unsigned first, unsigned end) {
  for (bool any_ready = true; any_ready;) {
    any_ready = false;
    for (threadIdx.x = first; threadIdx.x < end; threadIdx.x++) {
      Fibre& fibre = fibres[threadIdx.x];
      if (fibre.state == State::READY) switch_stacks(&scheduler_stack, fibre.stack_pointer);
      any_ready |= fibre.state == State::READY;
    }
  }
}

void run_block() {
  std::for_each_n(fibres, blockDim.x, reset);
  for (bool any_waited = true; any_waited;) {
    for (unsigned first = 0; first < blockDim.x; first += warpSize)
      run_warp(first, std::min(first + warpSize, blockDim.x));
    any_waited = false;
    for (unsigned thread = 0; thread < blockDim.x; thread++) {
      if (fibres[thread].state != State::AT_BLOCK_BARRIER) continue;
      fibres[thread].state = State::READY;
      any_waited = true;
    }
  }
}

constexpr int SUCCESS = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, NOT_FOUND = 500;

}  // namespace

extern "C" {

Index threadIdx, blockIdx, blockDim, gridDim;
uint64_t shuffled[MOST_THREADS];
long launches;

void wait_for_warp() { suspend(State::READY); }
void wait_for_block() { suspend(State::AT_BLOCK_BARRIER); }

void run_alone(Kernel kernel, void** arguments) {
  gridDim.x = blockDim.x = 1;
  run_in_turn(kernel, arguments);
}

void run_in_turn(Kernel kernel, void** arguments) {
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) kernel(arguments);
}

void run_interleaved(Kernel kernel, void** arguments) {
  running_kernel = kernel;
  running_arguments = arguments;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block();
}

// A module is a shared library, and a function is the entry point that compiler.py adds.
int cuModuleLoad(void** module, const char* path) {
  *module = dlopen(path, RTLD_NOW);
  if (!*module) fputs(dlerror(), stderr);
  return *module ? SUCCESS : INVALID_IMAGE;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("launch_") + name).c_str());
  return *function ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(Kernel launch, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z,
                   unsigned shared_bytes, void* stream, void** arguments) {
  bool one_dimensional = grid_y * grid_z * block_y * block_z == 1;
  if (!one_dimensional || block_x > MOST_THREADS) return INVALID_VALUE;
  static std::mutex one_at_a_time;  // The indices and the fibres are global.
  std::lock_guard<std::mutex> lock(one_at_a_time);
  launches++;
  gridDim = {grid_x, 1, 1};
  blockDim = {block_x, 1, 1};
  launch(arguments);
  return SUCCESS;
}
}
