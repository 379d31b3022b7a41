// The calls that CuPy makes of CUDA's runtime, for two devices in host memory.
// Names and numbers are those of CUDA's headers. Trailing parameters that are not
// needed, such as streams, are left out, which the calling convention allows.
#include <atomic>
#include <cstdlib>
#include <cstring>

#include "threads.h"

namespace {

constexpr int SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101;
constexpr int DEVICES = 2, CUDA_VERSION = 12090, DEVICE_TO_HOST = 2;

thread_local int current_device = 0;
std::atomic<long> next_handle = 16;  // Lower ones stand for the default streams.

// CUDA's functions give their result through a pointer.
template <class T, class Value>
int give(T* result, Value value) {
  *result = value;
  return SUCCESS;
}

}  // namespace

extern "C" {

long waits;

// Stands for every other call. All work is done when its call returns, so there is
// nothing to record, to order or to destroy.
int succeed() { return SUCCESS; }

const char* cudaGetErrorName(int) { return "an error of the emulator"; }
const char* cudaGetErrorString(int) { return "see tests/emulated_cupy"; }

// Devices

int cudaDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int* version) { return give(version, CUDA_VERSION); }
int cudaGetDeviceCount(int* count) { return give(count, DEVICES); }
int cudaGetDevice(int* device) { return give(device, current_device); }
int cuCtxGetCurrent(long* context) { return give(context, 1); }

int cudaSetDevice(int device) {
  return 0 <= device && device < DEVICES ? give(&current_device, device) : INVALID_DEVICE;
}

// Without peer access, CuPy refuses an operand that is not on the current device.
int cudaDeviceCanAccessPeer(int* can) { return give(can, false); }

int cudaDeviceGetAttribute(int* value, int attribute) {
  enum { THREADS_PER_BLOCK = 1, WARP_SIZE = 10, MULTIPROCESSORS = 16, MAJOR_VERSION = 75 };
  switch (attribute) {
    case THREADS_PER_BLOCK: return give(value, MOST_THREADS);
    case WARP_SIZE: return give(value, warpSize);
    case MULTIPROCESSORS: return give(value, 8);
    case MAJOR_VERSION: return give(value, 8);
    default: return give(value, 0);
  }
}

// Device 0 is a consumer card, and device 1 has fast float64.
int cudaGetDeviceProperties(char* properties, int device) {
  // These are offsets in cudaDeviceProp, which begins with the name.
  constexpr int FILLED_BYTES = 1000, WARP_SIZE = 308, MAJOR = 360, MINOR = 364;
  auto field = [&](int offset) { return reinterpret_cast<int*>(properties + offset); };
  memset(properties, 0, FILLED_BYTES);
  strcpy(properties, device ? "NVIDIA A100-SXM4-80GB" : "NVIDIA GeForce RTX 4090");
  *field(MAJOR) = 8, *field(MINOR) = device ? 0 : 9;
  return give(field(WARP_SIZE), warpSize);
}

// Memory

// New memory reads as NaN, so that a use before it is written shows.
int cudaMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 512, bytes)) return OUT_OF_MEMORY;
  memset(*memory, 0xff, bytes);
  return SUCCESS;
}
int cudaHostAlloc(void** memory, size_t bytes) { return cudaMalloc(memory, bytes); }

int cudaFree(void* memory) {
  free(memory);
  return SUCCESS;
}
int cudaFreeHost(void* memory) { return cudaFree(memory); }

int cudaMemGetInfo(size_t* unused, size_t* total) { return give(unused, *total = 1ul << 31); }

// Every host pointer counts as memory that is not pinned.
int cudaPointerGetAttributes(char* attributes) {
  memset(attributes, 0, 2 * sizeof(int) + 2 * sizeof(void*));
  return SUCCESS;
}

int cudaMemset(void* memory, int value, size_t bytes) {
  memset(memory, value, bytes);
  return SUCCESS;
}
int cudaMemsetAsync(void* memory, int value, size_t bytes) {
  return cudaMemset(memory, value, bytes);
}

int cudaMemcpy(void* to, void* from, size_t bytes, int direction) {
  waits += direction == DEVICE_TO_HOST;
  memmove(to, from, bytes);
  return SUCCESS;
}
int cudaMemcpyAsync(void* to, void* from, size_t bytes, int direction) {
  return cudaMemcpy(to, from, bytes, direction);
}

int cudaMemcpyPeer(void* to, int to_device, void* from, int from_device, size_t bytes) {
  memmove(to, from, bytes);
  return SUCCESS;
}
int cudaMemcpyPeerAsync(void* to, int to_device, void* from, int from_device, size_t bytes) {
  return cudaMemcpyPeer(to, to_device, from, from_device, bytes);
}

// Streams and events

int cudaStreamCreateWithFlags(long* stream) { return give(stream, next_handle++); }
int cudaEventCreateWithFlags(long* event) { return give(event, next_handle++); }
int cudaStreamIsCapturing(void* stream, int* status) { return give(status, false); }
}
