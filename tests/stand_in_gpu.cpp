// A fake "cuda" device for a CPU-only build of torch. stand_in_gpu.py builds and describes it.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <atomic>
#include <cstring>
using namespace at;
using std::optional;
// Device addresses have this bit set, so the host crashes if it reads one, as with a real GPU.
static const uintptr_t DEVICE_BIT = uintptr_t(1) << 56;
static char* host_address(const void* p) { return (char*)((uintptr_t)p & ~DEVICE_BIT); }
static const Device GPU(kCUDA, 0);
// These count bytes: those in use, their peak since it was last read, and the device's total.
static std::atomic<int64_t> used{0}, peak{0}, total{int64_t(1) << 36};
extern "C" int64_t stand_in_used() { return used; }
extern "C" int64_t stand_in_peak() { return peak.exchange(used); }
extern "C" void stand_in_room(int64_t bytes) { total = bytes; }

// Allocates host memory, and hands it out under device addresses. A 64-byte header before each
// block holds its size.
static struct Memory final : Allocator {
  static void release(void* block) { used -= *(int64_t*)block; c10::free_cpu(block); }
  DataPtr allocate(size_t n) override {
    TORCH_CHECK_WITH(OutOfMemoryError, used + (int64_t)n <= total, "CUDA out of memory. Tried to allocate ", n, " bytes");
    char* block = (char*)c10::alloc_cpu(n + 64);
    *(int64_t*)block = n; peak = std::max<int64_t>(peak, used += n);
    return {n ? (void*)((uintptr_t)(block + 64) | DEVICE_BIT) : nullptr, block, release, GPU};
  }
  void copy_data(void* to, const void* from, size_t n) const override { memcpy(host_address(to), host_address(from), n); }
} memory;

// There is one device. Its streams are only ids, since every operator runs at once.
static thread_local c10::StreamId current_stream = 0;
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static Stream of(c10::StreamId id) { return Stream(Stream::UNSAFE, GPU, id); }
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return of(current_stream); }
  Stream getDefaultStream(Device) const override { return of(0); }
  Stream getNewStream(Device, int) const override { static std::atomic<int> n{0}; return of(++n); }
  Stream exchangeStream(Stream s) const override { return of(std::exchange(current_stream, s.id())); }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Tells torch that CUDA is available.
namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}

// Returns a CPU tensor that views the memory of a device tensor.
static Tensor on_host(const Tensor& t) {
  return t.is_cuda() ? from_blob(t.numel() ? host_address(t.const_data_ptr()) : nullptr, t.sizes(), t.strides(), t.options().device(kCPU)) : t;
}

// The operators below manage memory and views, which the CPU fallback cannot do for a device.
static const DispatchKeySet KEYS(DispatchKey::CUDA);
static Tensor empty_(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, KEYS, dtype_or_default(dtype), format);
}
static Tensor strided_(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, KEYS, dtype_or_default(dtype));
}
static void grow(const Tensor& t, size_t bytes) {
  auto* storage = t.storage().unsafeGetStorageImpl();
  if (bytes <= storage->nbytes()) return;
  auto fresh = memory.allocate(bytes);
  if (storage->nbytes()) memory.copy_data(fresh.get(), storage->data(), storage->nbytes());
  storage->set_data_ptr_noswap(std::move(fresh)); storage->set_nbytes(bytes);
}
static const Tensor& resize(const Tensor& t, IntArrayRef size, optional<MemoryFormat>) {
  if (t.sizes() == size) return t;
  t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  grow(t, (t.numel() + t.storage_offset()) * t.itemsize());
  return t;
}
static Tensor& set_to(Tensor& t, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage); impl->set_storage_offset(offset);
  stride.size() == size.size() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  return t;
}
static Tensor& copy(Tensor& to, const Tensor& from, bool) { if (to.numel()) on_host(to).copy_(on_host(from)); return to; }
static Tensor copy_back(const Tensor& from, const Tensor& to) { resize(to, from.sizes(), {}); if (to.numel()) on_host(to).copy_(on_host(from)); return to; }
static void record(Tensor&, Stream) {}

// Runs any other operator on the CPU, after enforcing CUDA's rule on mixed devices: a CPU tensor is
// allowed only as a 0-dimensional input, or as indices.
static void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto values = torch::jit::last(*stack, schema.arguments().size());
  for (size_t i = 0; i < values.size(); i++) {
    const auto& argument = schema.arguments()[i];
    if (values[i].isList() && argument.name() == "indices") continue;
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    auto check = [&](const c10::IValue& v) {
      if (!v.isTensor() || !v.toTensor().defined() || v.toTensor().is_cuda()) return;
      TORCH_CHECK(v.toTensor().dim() == 0 && !is_written, "Expected all tensors to be on the same device, but found cuda:0 and ",
                  v.toTensor().device(), " (argument ", argument.name(), " of ", schema.name(), ")");
    };
    if (values[i].isList()) for (const auto& v : values[i].toListRef()) check(v); else check(values[i]);
  }
  at::native::cpu_fallback(op, stack, true);
}
TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  c10::SetAllocator(kCUDA, &memory);
  m.impl("empty.memory_format", empty_); m.impl("empty_strided", strided_); m.impl("resize_", resize);
  m.impl("copy_", copy); m.impl("_copy_from_and_resize", copy_back); m.impl("record_stream", record);
  m.impl("set_.source_Storage_storage_offset", set_to);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("as_strided", native::as_strided_tensorimpl); m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias); m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real); m.impl("view_as_complex", native::view_as_complex);
}
