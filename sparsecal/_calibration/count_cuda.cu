// Adds the magnitudes of x [rows, width] to a table [groups, BINS + 2], in one read of x.
// bins.py describes the table. Defined by the caller: BITS (16 or 32), SHIFT and INFINITY_BITS.
//
// Activations crowd into a few hundred bins, and global atomics on one address queue up. So each
// block counts the bins from `low` to `low + window` in shared memory, and zeros in a register.
typedef unsigned long long Count;
#if BITS == 16
typedef unsigned short Element;
#else
typedef unsigned Element;
#endif
constexpr unsigned MAGNITUDE = (1u << (BITS - 1)) - 1, BINS = (MAGNITUDE >> SHIFT) + 1;
constexpr int PER_VECTOR = 128 / BITS;

#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(Type, name) extern __shared__ Type name[]
#endif
DYNAMIC_SHARED(unsigned, own);

// One thread's share of the counting.
struct Counter {
  unsigned low, window, zeros, peak;
  Count* table;

  __device__ void add(unsigned bits) {
    bits &= MAGNITUDE;
    unsigned bin = bits >> SHIFT;
    if (bits < INFINITY_BITS) peak = max(peak, bits);
    if (bits == 0) zeros++;
    else if (bin - low < window) atomicAdd(own + (bin - low), 1u);
    else atomicAdd(table + bin, 1ull);
  }

  // Reads 16 bytes at a time, and one by one the values before and after the aligned part.
  __device__ void add_span(const Element* x, long long size) {
    long long head = min(size, (long long)((0 - (unsigned long long)x) % 16 / sizeof(Element)));
    long long vectors = (size - head) / PER_VECTOR, tail = head + vectors * PER_VECTOR;
    if (threadIdx.x < head) add(x[threadIdx.x]);
    if (tail + threadIdx.x < size) add(x[tail + threadIdx.x]);
    for (long long i = threadIdx.x; i < vectors; i += blockDim.x) {
      uint4 vector = ((const uint4*)(x + head))[i];
      unsigned words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; j++) {
        add(words[j]);
        if (BITS == 16) add(words[j] >> 16);
      }
    }
  }

  // Moves the block's counts to the table. Every thread of the block must call it.
  __device__ void flush() {
    __syncthreads();
    for (unsigned i = threadIdx.x; i < window; i += blockDim.x) {
      if (own[i]) atomicAdd(table + low + i, (Count)own[i]);
      own[i] = 0;
    }
    for (int step = 16; step; step /= 2) {
      zeros += __shfl_down_sync(~0u, zeros, step);
      peak = max(peak, __shfl_down_sync(~0u, peak, step));
    }
    if (threadIdx.x % 32 == 0) {
      if (zeros) atomicAdd(table, (Count)zeros);
      if (peak > table[BINS]) atomicMax(table + BINS, (Count)peak);
    }
    zeros = peak = 0;
    __syncthreads();
  }
};

// Row r of x counts for row `group[r]` of the table, or for none if that is out of range. With no
// `group`, all count for row 0. Each block takes an equal span of x.
extern "C" __global__ void __launch_bounds__(1024)
count(const Element* x, const long long* group, Count* tables, long long rows, long long width,
      long long groups, long long low, long long window) {
  for (unsigned i = threadIdx.x; i < window; i += blockDim.x) own[i] = 0;
  __syncthreads();
  Counter counter = {(unsigned)low, (unsigned)window, 0, 0, tables};
  long long size = rows * width;
  long long at = size * blockIdx.x / gridDim.x, end = size * (blockIdx.x + 1) / gridDim.x;
  bool has_counts = false;
  while (at < end) {
    long long current = 0, stop = end;
    if (group) {  // take the whole run of rows that share a table
      long long row = at / width;
      current = group[row];
      while (++row * width < end && group[row] == current) {}
      stop = min(end, row * width);
    }
    if (0 <= current && current < groups) {
      Count* table = tables + current * (BINS + 2);
      if (has_counts && table != counter.table) counter.flush();
      counter.table = table;
      counter.add_span(x + at, stop - at);
      has_counts = true;
    }
    at = stop;
  }
  if (has_counts) counter.flush();
}
