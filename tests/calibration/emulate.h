// Runs a CUDA kernel on CPU threads, one block at a time, so that its logic can be tested with no
// GPU. emulation.py puts this file in front of the kernel's source.
#include <algorithm>
#include <atomic>
#include <barrier>
#include <deque>
#include <thread>
#include <vector>
using std::max, std::min;
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define DYNAMIC_SHARED(Type, name) alignas(16) static Type name[1 << 16]
struct uint4 { unsigned x, y, z, w; };
struct Index { unsigned x, y; };
static thread_local Index threadIdx;
static Index blockIdx, blockDim, gridDim;
// The first barrier is the block's, and each warp has one after that.
static std::deque<std::barrier<>> barriers;

static void __syncthreads() { barriers[0].arrive_and_wait(); }
template <class T> T atomicAdd(T* address, T value) { return std::atomic_ref(*address).fetch_add(value); }
template <class T> void atomicMax(T* address, T value) {
  for (T old = *address; old < value && !std::atomic_ref(*address).compare_exchange_weak(old, value);) {}
}
// Returns the value of the thread `step` lanes higher in the warp, or this thread's if there is none.
template <class T> static T __shfl_down_sync(unsigned, T value, int step) {
  static T lanes[1024];
  auto& warp = barriers[1 + threadIdx.x / 32];
  lanes[threadIdx.x] = value;
  warp.arrive_and_wait();
  if (threadIdx.x % 32 + step < 32) value = lanes[threadIdx.x + step];
  warp.arrive_and_wait();
  return value;
}

// Runs a kernel on x * y blocks. As for `Kernel` in count_cuda.py, each argument takes 8 bytes.
// There are at most 12 arguments.
extern "C" void launch(void (*kernel)(...), unsigned x, unsigned y, unsigned threads, long long* a) {
  gridDim = {x, y}, blockDim = {threads, 1};
  for (unsigned block = 0; block < x * y; block++) {
    blockIdx = {block % x, block / x};
    barriers.clear();
    for (unsigned i = 0; i <= threads / 32; i++) barriers.emplace_back(i ? 32 : threads);
    std::vector<std::jthread> pool;
    for (unsigned i = 0; i < threads; i++)
      pool.emplace_back([=] {
        threadIdx = {i, 0};
        kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
      });
  }
}
