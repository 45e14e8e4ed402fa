// Collectives with NCCL's demands, carried out by gloo.
#pragma once
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "memory.h"

namespace simulation {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// The peers of plain sends and receives. NCCL makes a communicator for each.
inline std::set<std::pair<const void*, int>> pair_communicators;

// The outputs get their values when somebody waits for them, and no sooner.
class LateWork final : public c10d::Work {
 public:
  LateWork(Tensors outputs, Tensors values) : outputs_(std::move(outputs)), values_(std::move(values)) { finish(); }
  bool wait(std::chrono::milliseconds) override {
    for (size_t index = 0; index < values_.size(); ++index) on_host(outputs_[index]).copy_(values_[index]);
    values_.clear();
    return true;
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait({});
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tensors outputs_, values_;
};

class Backend final : public c10d::Backend {
 public:
  Backend(c10::intrusive_ptr<c10d::Backend> gloo, c10::DeviceIndex own_device)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)), own_device_(SIMULATED, own_device) {}
  const std::string getBackendName() const override { return "simccl"; }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    auto values = staged(tensors);
    return finished(gloo_->broadcast(values, options), tensors, values);
  }
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return c10::make_intrusive<LateWork>(tensors, Tensors{reduced(tensors.at(0), options.reduceOp)});
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    Tensors values{reduced(tensors.at(0), options.reduceOp)};
    return c10::make_intrusive<LateWork>(tensors, getRank() == options.rootRank ? values : Tensors{});
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    auto values = staged(outputs);
    auto sent = staged(inputs);
    return finished(gloo_->allgather(values, sent, options), outputs.at(0), values.at(0));
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    auto values = staged(outputs);
    auto sent = staged(inputs);
    const auto work = gloo_->gather(values, sent, options);
    return outputs.empty() ? finished(work, {}, {}) : finished(work, outputs[0], values[0]);
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    auto values = staged(outputs);
    auto sent = staged(inputs);
    return finished(gloo_->scatter(values, sent, options), outputs, values);
  }
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes, const c10d::AllToAllOptions& options) override {
    auto values = staged(output), sent = staged(input);
    return finished(gloo_->alltoall_base(values, sent, output_sizes, input_sizes, options), {output}, {values});
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    auto values = staged(output).view(-1), sent = staged(input).view(-1);
    return finished(gloo_->_allgather_base(values, sent, options), {output}, {values.view(output.sizes())});
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options) override {
    const auto own_part = reduced(input, options.reduceOp).view({getSize(), -1})[getRank()];
    return c10::make_intrusive<LateWork>(Tensors{output}, Tensors{own_part.view_as(staged(output))});
  }
  // DTensor's collectives come as lists of one.
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(inputs.size() == 1, "coalescing is not simulated");
    return _allgather_base(outputs[0], inputs[0], options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(inputs.size() == 1, "coalescing is not simulated");
    return _reduce_scatter_base(outputs[0], inputs[0], options);
  }
  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    pair_communicators.emplace(this, peer);
    auto sent = staged(tensors);
    return finished(gloo_->send(sent, peer, tag), {}, {});
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    pair_communicators.emplace(this, peer);
    auto values = staged(tensors);
    return finished(gloo_->recv(values, peer, tag), tensors, values);
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override { return finished(gloo_->barrier(), {}, {}); }

 private:
  // A copy for gloo to work on.
  at::Tensor staged(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.device() == own_device_, "Duplicate GPU detected, or a CPU tensor: the rank of ", own_device_,
                " sent from ", tensor.device());
    TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    return on_host(tensor).clone();
  }
  template <typename Item>
  std::vector<Item> staged(const std::vector<Item>& items) const {
    std::vector<Item> copies;
    for (const auto& item : items) copies.push_back(staged(item));
    return copies;
  }
  at::Tensor reduced(const at::Tensor& tensor, const c10d::ReduceOp& operation) const {
    const bool averages = operation == c10d::ReduceOp::AVG;
    Tensors values{staged(tensor)};
    c10d::AllreduceOptions options;
    options.reduceOp = averages ? c10d::ReduceOp(c10d::ReduceOp::SUM) : operation;
    gloo_->allreduce(values, options)->wait();
    return averages ? values[0].div_(getSize()) : values[0];
  }
  static WorkPtr finished(const WorkPtr& work, Tensors outputs, Tensors values) {
    work->wait();
    return c10::make_intrusive<LateWork>(std::move(outputs), std::move(values));
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  at::Device own_device_;
};

}  // namespace simulation
