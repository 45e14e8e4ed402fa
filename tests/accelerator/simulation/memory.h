// The devices' memory and pinned memory. Both are the host's.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <set>

#include "streams.h"

namespace simulation {

// Fresh memory reads as NaN, so that a value which was never written, or is still on its way, shows.
inline void* allocate_poisoned(size_t bytes) {
  return bytes ? std::memset(c10::alloc_cpu(bytes), 0xFF, bytes) : nullptr;
}

struct DeviceAllocator final : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* data = allocate_poisoned(bytes);
    return {data, data, &c10::free_cpu, at::Device(SIMULATED, current_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
inline DeviceAllocator device_allocator;

class PinnedAllocator final : public at::Allocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    void* data = allocate_poisoned(bytes);
    std::lock_guard lock(mutex_);
    if (data) blocks_.insert(data);
    return {data, data, &release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
  static bool holds(const void* data) {
    std::lock_guard lock(mutex_);
    return blocks_.count(data);
  }

 private:
  static void release(void* data) {
    std::lock_guard lock(mutex_);
    blocks_.erase(data);
    c10::free_cpu(data);
  }
  static inline std::mutex& mutex_ = *new std::mutex;
  static inline std::set<const void*>& blocks_ = *new std::set<const void*>;
};
inline PinnedAllocator pinned_allocator;

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  land(uploads.take(storage.device().index()));
  c10::DeviceGuard guard(storage.device());
  auto fresh = device_allocator.allocate(bytes);
  if (storage.data() && bytes) std::memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// The same memory as a CPU tensor, whatever is still on its way there.
inline at::Tensor host_alias(const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "illegal memory access: this tensor's storage was freed");
  const auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, tensor.options().device(at::kCPU));
}

// What a kernel sees of a tensor.
inline at::Tensor on_host(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  land(uploads.take(tensor.device().index()));
  return host_alias(tensor);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

}  // namespace simulation
