// The simulated accelerator's process group: gloo carries the bytes, and nccl.py judges each call. Also the Python module.

#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include "accelerator.h"

namespace simulated {
namespace {

using namespace c10d;
using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<Work>;

template <typename T>
T& lvalue(T&& value) { return static_cast<T&>(value); }

// Whether it is sent, the peer, the memory, and the index of its device.
using Message = std::tuple<bool, int, at::Tensor, int>;
using Wait = std::function<void()>;
using Announce = std::function<void(std::string, Tensors)>;
using Post = std::function<Wait(std::vector<Message>, bool)>;

struct Posted final : Work {
  explicit Posted(Wait finish) : finish(std::move(finish)) {}
  bool wait(std::chrono::milliseconds) override { return std::exchange(finish, [] {})(), true; }
  Wait finish;
};

class Group final : public Backend {
 public:
  Group(c10::intrusive_ptr<Backend> gloo, Announce announce, Post post)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(gloo), announce_(announce), post_(post) {}
  const std::string getBackendName() const override { return "simulated"; }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    return all(c10::str("broadcast from ", options.rootRank), tensors)->broadcast(checked(tensors), options);
  }
  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    return all(reducing("all_reduce", options.reduceOp), tensors)->allreduce(checked(tensors), options);
  }
  WorkPtr reduce(Tensors& tensors, const ReduceOptions& options) override {
    auto name = c10::str(reducing("reduce", options.reduceOp), " to ", options.rootRank);
    return all(name, tensors)->reduce(checked(tensors), options);
  }
  WorkPtr barrier(const BarrierOptions&) override { return simulated::synchronize(-1), all("barrier", {})->barrier(); }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs, const AllgatherOptions& options) override {
    return all("all_gather", inputs)->allgather(lvalue(std::vector<Tensors>{checked(outputs.at(0))}), checked(inputs), options);
  }
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs, const ScatterOptions& options) override {
    std::vector<Tensors> lists;
    for (auto& list : inputs) lists.push_back(checked(list));
    return all(c10::str("scatter from ", options.rootRank), outputs)->scatter(checked(outputs), lists, options);
  }
  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs, const GatherOptions& options) override {
    std::vector<Tensors> lists;
    for (auto& list : outputs) lists.push_back(checked(list));
    return all(c10::str("gather to ", options.rootRank), inputs)->gather(lists, checked(inputs), options);
  }
  // Unlike gloo, NCCL takes any shapes with the right numbers of elements.
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& options) override {
    return all("all_gather", {input})
        ->_allgather_base(lvalue(checked(output).view(-1)), lvalue(checked(input).view(-1)), options);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const ReduceScatterOptions& options) override {
    return all(reducing("reduce_scatter", options.reduceOp), {input})
        ->_reduce_scatter_base(lvalue(checked(output)), lvalue(checked(input)), options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const AllgatherOptions& options) override {
    return all("all_gather", inputs)->allgather_into_tensor_coalesced(checked(outputs), checked(inputs), options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const ReduceScatterOptions& options) override {
    return all(reducing("reduce_scatter", options.reduceOp), inputs)
        ->reduce_scatter_tensor_coalesced(checked(outputs), checked(inputs), options);
  }

  void shutdown() override { announce_("shutdown", {}); }

  // The tag is dropped, so messages match by their order alone.
  WorkPtr send(Tensors& tensors, int peer, int) override { return message(true, peer, tensors.at(0)); }
  WorkPtr recv(Tensors& tensors, int peer, int) override { return message(false, peer, tensors.at(0)); }
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { group_.emplace(); }
  WorkPtr endCoalescing() override { return c10::make_intrusive<Posted>(post_(*std::exchange(group_, std::nullopt), true)); }

 private:
  static std::string reducing(const char* name, const ReduceOp& op) { return c10::str(name, " with operator ", int(op.op_)); }

  static void refuse_threads() { TORCH_CHECK(gettid() == getpid(), "The training group is for the main thread only"); }

  Backend* all(const std::string& name, const Tensors& tensors) {
    refuse_threads();
    checked(tensors);
    announce_(name, tensors);
    return gloo_.get();
  }

  WorkPtr message(bool is_sent, int peer, const at::Tensor& tensor) {
    refuse_threads();
    Message message{is_sent, peer, checked(tensor), tensor.device().index()};
    if (!group_) return c10::make_intrusive<Posted>(post_({message}, false));
    group_->push_back(message);
    return nullptr;
  }

  static at::Tensor checked(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.device().type() == kDevice, "The training group takes only device tensors");
    TORCH_CHECK(tensor.is_contiguous(), "The training group takes only contiguous tensors");
    switch (tensor.scalar_type()) {
      case at::kFloat8_e4m3fn: case at::kFloat8_e5m2:
        return on_host(tensor).view(at::kByte);
      case at::kBool: case at::kByte: case at::kChar: case at::kInt: case at::kLong:
      case at::kHalf: case at::kBFloat16: case at::kFloat: case at::kDouble:
        return on_host(tensor);
      default:
        TORCH_CHECK(false, "The training group does not take ", tensor.scalar_type());
    }
  }

  // The result lives until the end of the calling expression.
  static Tensors& checked(const Tensors& tensors, Tensors&& result = {}) {
    for (const auto& tensor : tensors) result.push_back(checked(tensor));
    return result;
  }

  c10::intrusive_ptr<Backend> gloo_;
  Announce announce_;
  Post post_;
  std::optional<std::vector<Message>> group_;
};

}  // namespace

PYBIND11_MODULE(simulated_accelerator, module) {
  module.def("group", [](c10::intrusive_ptr<Backend> gloo, Announce announce, Post post) -> c10::intrusive_ptr<Backend> {
    return c10::make_intrusive<Group>(gloo, announce, post);
  });
  module.def("default_generator", [](int index) { return default_generator(index); });
  module.def("empty_cache", [] { counters.reserved_bytes = counters.allocated_bytes; });
  module.def("reserved_bytes", [] { return counters.reserved_bytes; });
  module.def("contexts", [] { return counters.contexts; });
  module.def("pinned_bytes", [] { return counters.pinned_bytes; });
  module.def("pageable_bytes", [] { return counters.pageable_bytes; });
  module.def("synchronizations", [] { return counters.synchronizations; });
}

}  // namespace simulated
