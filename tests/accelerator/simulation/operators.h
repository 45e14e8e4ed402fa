// The operators that a device must have. All others check their devices as CUDA does, and then run on the CPU.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <c10/util/ScopeExit.h>

#include "memory.h"

namespace simulation {

using at::Tensor;
constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

// A kernel borrows the CPU through copies, which must not count as the program's waiting for its stream.
inline thread_local bool is_in_kernel = false;

inline Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, KEYS, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, KEYS, c10::dtype_or_default(dtype));
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (tensor.numel() && needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef size,
                           at::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride, offset);
  } else {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

inline void wait_for(const Tensor& tensor) {
  if (!is_in_kernel) synchronize(tensor.device().index(), current_stream(tensor.device()).id());
}

inline LateCopies later(Tensor from, Tensor to) {
  return {std::make_shared<LateCopy>([from, to] {
    c10::InferenceMode no_autograd;
    to.copy_(from);
  })};
}

// Without blocking, values reach the CPU when their own stream is synchronised, and pinned memory is read
// only when the device next needs any tensor.
inline Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (non_blocking && to.is_cpu()) {
    downloads.add(current_stream(from.device()), later(on_host(from).clone(), host_alias(to)));
  } else if (non_blocking && from.is_cpu() && PinnedAllocator::holds(from.storage().data())) {
    uploads.add(current_stream(to.device()), later(host_alias(from), on_host(to)));
  } else {
    if (to.is_cpu()) wait_for(from);
    on_host(to).copy_(on_host(from));
  }
  return to;
}

inline Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  to.resize_(from.sizes());
  return copy_from(from, to, false);
}

inline at::Scalar item(const Tensor& tensor) {
  wait_for(tensor);
  return on_host(tensor).item();
}

inline void record_stream(Tensor&, c10::Stream) {}

inline void check_devices(const c10::FunctionSchema& schema, const torch::jit::Stack& stack) {
  const bool takes_indices = schema.name().find("index") != std::string::npos;
  std::optional<at::Device> first;
  const auto check = [&](const Tensor& tensor) {
    if (!tensor.defined()) return;
    if (tensor.is_cpu() && (tensor.dim() == 0 || (takes_indices && !tensor.is_floating_point()))) return;
    TORCH_CHECK(!first || *first == tensor.device(), "Expected all tensors to be on the same device, but found ", *first,
                " and ", tensor.device(), " in ", schema.name());
    first = tensor.device();
  };
  for (const auto& argument : torch::jit::last(stack, schema.arguments().size())) {
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList()) std::ranges::for_each(argument.toTensorVector(), check);
  }
}

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  check_devices(op.schema(), *stack);
  const auto leave = c10::make_scope_exit([before = std::exchange(is_in_kernel, true)] { is_in_kernel = before; });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace simulation
