// Registers the simulated device with torch, and gives Python its backend.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include "backend.h"
#include "operators.h"

namespace simulation {

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
REGISTER_ALLOCATOR(SIMULATED, &device_allocator);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("record_stream", record_stream);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
}

}  // namespace simulation

PYBIND11_MODULE(simulated_accelerator, module) {
  using Gloo = c10::intrusive_ptr<c10d::Backend>;
  at::RegisterPrivateUse1HooksInterface(new simulation::Hooks);
  module.attr("DEVICE_COUNT") = int(simulation::DEVICE_COUNT);
  module.def("current_device", [] { return int(simulation::current_device); });
  module.def("select_device", [](int index) { simulation::current_device = index; });
  module.def("backend", [](Gloo gloo, int own_device) -> Gloo {
    return c10::make_intrusive<simulation::Backend>(std::move(gloo), own_device);
  });
  module.def("pair_communicators", [] { return simulation::pair_communicators.size(); });
}
