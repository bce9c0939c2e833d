// A device type for torch's PrivateUse1 slot that computes on the CPU and is at least as strict as CUDA.
// accelerator.py lists the rules.

#include <Python.h>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "accelerator.h"

namespace simulated {

Counters counters;

namespace {

thread_local c10::DeviceIndex current_index = 0;
thread_local bool in_kernel = false;
const pid_t owner = getpid();

// A thread that holds the mutex needs the GIL to reference or free a tensor, so a waiting thread releases the GIL.
struct Mutex : std::recursive_mutex {
  void lock() {
    if (try_lock()) return;
    PyThreadState* thread_state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    std::recursive_mutex::lock();
    if (thread_state) PyEval_RestoreThread(thread_state);
  }
} mutex;

void refuse_forks() { TORCH_CHECK(getpid() == owner, "The device cannot be used in a forked process"); }

c10::DeviceIndex resolved(c10::DeviceIndex index) { return index < 0 ? current_index : index; }

at::Device current_device() { return at::Device(kDevice, current_index); }

// Streams

// The ID of a device's default stream is the device index. Side streams have the IDs from kDeviceCount on.
using StreamId = c10::StreamId;
thread_local std::map<c10::DeviceIndex, StreamId> current_streams;

StreamId get_stream_id(const c10::Stream& stream) { return stream.id() ? stream.id() : resolved(stream.device_index()); }

StreamId get_current_stream_id(c10::DeviceIndex index) { return current_streams.try_emplace(index, index).first->second; }

c10::Stream make_stream(c10::DeviceIndex index, StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, at::Device(kDevice, index), id < kDeviceCount ? 0 : id);
}

// For each stream, the sequence number of its last operation that is ordered before some point.
struct VectorClock : std::map<StreamId, uint64_t> {
  bool includes(StreamId stream, uint64_t sequence_number) const { return contains(stream) && at(stream) >= sequence_number; }
  bool includes(const VectorClock& other) const {
    return std::all_of(other.begin(), other.end(), [&](auto& entry) { return includes(entry.first, entry.second); });
  }
  void merge(const VectorClock& other) {
    for (auto [stream, sequence_number] : other) (*this)[stream] = std::max((*this)[stream], sequence_number);
  }
};
std::map<StreamId, VectorClock> stream_clocks;

struct Event {
  c10::DeviceIndex index;
  StreamId stream;
  VectorClock clock;
};

Event record_event(const c10::Stream& stream) {
  std::lock_guard lock(mutex);
  return {resolved(stream.device_index()), get_stream_id(stream), stream_clocks[get_stream_id(stream)]};
}

// Memory

// No process can map an address with this bit, so host code that follows a device pointer crashes.
constexpr uintptr_t kUnreachable = uintptr_t{1} << 62;
void* flip(const void* address) { return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kUnreachable); }

// Fresh memory holds NaNs, so that reading it too early does not pass by luck.
void* allocate_garbage(size_t nbytes) { return std::memset(std::aligned_alloc(64, nbytes / 64 * 64 + 64), 0xFF, nbytes); }

// A device allocation. Queued copies share its ownership, so that they can access it after torch has freed it.
struct Block {
  Block(size_t nbytes, StreamId stream) : memory(allocate_garbage(nbytes)), nbytes(nbytes), allocation_stream(stream) {}
  ~Block() { std::free(memory); }

  void* memory;
  size_t nbytes;
  StreamId allocation_stream;
  std::set<StreamId> recorded_streams;  // by Tensor.record_stream
  VectorClock writes, kernel_reads;
};
using BlockPtr = std::shared_ptr<Block>;

void poison_freed_block(Block& block);

struct DeviceAllocator final : at::Allocator {
  at::DataPtr allocate(size_t nbytes) override {
    refuse_forks();
    if (!nbytes) return {nullptr, current_device()};
    std::lock_guard lock(mutex);
    counters.contexts |= 1 << current_index;
    counters.reserved_bytes = std::max(counters.reserved_bytes, counters.allocated_bytes += nbytes);
    auto block = std::make_shared<Block>(nbytes, get_current_stream_id(current_index));
    return {flip(block->memory), new BlockPtr(block), release, current_device()};
  }
  static void release(void* context) {
    if (getpid() != owner) return;
    std::unique_ptr<BlockPtr> block(static_cast<BlockPtr*>(context));
    std::lock_guard lock(mutex);
    counters.allocated_bytes -= (*block)->nbytes;
    if (block->use_count() > 1) poison_freed_block(**block);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(flip(to), flip(from), nbytes); }
} device_allocator;

// Returns null if the storage has no memory.
BlockPtr get_block(const c10::Storage& storage) {
  auto* block = storage.data_ptr().cast_context<BlockPtr>(DeviceAllocator::release);
  return block ? *block : nullptr;
}

std::map<const char*, size_t> pinned_blocks;

struct PinnedAllocator final : at::Allocator {
  at::DataPtr allocate(size_t nbytes) override {
    size_t rounded = 1;  // to a power of two, as torch's pinned allocator has it
    while (rounded < nbytes) rounded *= 2;
    refuse_forks();
    void* memory = mmap(nullptr, rounded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_DONTFORK
    madvise(memory, rounded, MADV_DONTFORK);
#endif
    std::memset(memory, 0xFF, rounded);
    std::lock_guard lock(mutex);
    counters.pinned_bytes += pinned_blocks[static_cast<char*>(memory)] = rounded;
    return {memory, memory, release, at::kCPU};
  }
  static void release(void* memory) {
    if (getpid() != owner) return;
    std::lock_guard lock(mutex);
    size_t nbytes = pinned_blocks.extract(static_cast<char*>(memory)).mapped();
    counters.pinned_bytes -= nbytes;
    munmap(memory, nbytes);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }
} pinned_allocator;

bool is_pinned(const void* address) {
  std::lock_guard lock(mutex);
  auto block = pinned_blocks.upper_bound(static_cast<const char*>(address));
  return block != pinned_blocks.begin() && (--block, address < block->first + block->second);
}

// Copies

// Returns a CPU tensor that aliases the device tensor and keeps `memory_owner` alive.
template <typename Owner>
at::Tensor make_host_view(const at::Tensor& tensor, Owner memory_owner) {
  const at::Storage& storage = tensor.storage();
  TORCH_CHECK(storage.data() || !tensor.numel(), "This device tensor's memory has been freed");
  auto deleter = [](void* context) { delete static_cast<Owner*>(context); };
  at::DataPtr memory(storage.data() ? flip(storage.data()) : nullptr, new Owner(memory_owner), deleter, at::kCPU);
  at::Storage on_host(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(memory));
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(on_host), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// A copy between the host and a device. It keeps its host tensor alive until the host synchronizes with it.
struct QueuedCopy {
  at::Tensor from, to;
  bool is_to_device;
  const Block* block;  // the device memory that it has yet to read or write, or null once it has
  c10::DeviceIndex index;
  StreamId stream;
  uint64_t sequence_number;

  bool is_before(const VectorClock& clock) const { return clock.includes(stream, sequence_number); }
};
std::list<QueuedCopy> queue;

void execute_copies_into(const Block* block) {
  for (auto& copy : queue) {
    if (copy.is_to_device && copy.block == block) {
      copy.block = nullptr;
      copy.to.copy_(copy.from);
    }
  }
}

// Lets the copies out of `block` that `is_selected` read their source. Their destinations stay unchanged.
void read_sources(const Block* block, auto is_selected) {
  for (auto& copy : queue) {
    if (!copy.is_to_device && copy.block == block && is_selected(copy)) {
      execute_copies_into(block);
      copy.block = nullptr;
      copy.from = copy.from.clone();
    }
  }
}

// The caching allocator reuses a freed block on its allocation stream, after the work of the recorded streams.
void poison_freed_block(Block& block) {
  const VectorClock& clock = stream_clocks[block.allocation_stream];
  read_sources(&block, [&](auto& copy) { return copy.is_before(clock) || block.recorded_streams.contains(copy.stream); });
  std::memset(block.memory, 0xFF, block.nbytes);
}

enum class Access { kKernelRead, kKernelWrite, kCopyRead, kCopyWrite };

// Appends an operation on `storage` to its device's current stream, and returns the operation's sequence number.
uint64_t record_access(const c10::Storage& storage, Access access) {
  std::lock_guard lock(mutex);
  StreamId stream = get_current_stream_id(storage.device().index());
  VectorClock& clock = stream_clocks[stream];
  uint64_t sequence_number = ++clock[stream];
  BlockPtr block = get_block(storage);
  if (!block) return sequence_number;
  TORCH_CHECK(clock.includes(block->writes), "Data race: stream ", stream, " uses a tensor without waiting for the stream that wrote it");
  if (access == Access::kKernelWrite || access == Access::kCopyWrite) {
    TORCH_CHECK(clock.includes(block->kernel_reads), "Data race: stream ", stream, " writes a tensor without waiting for the stream that reads it");
    // The other copies out of the block read it later, and so see this write.
    read_sources(block.get(), [&](auto& copy) { return copy.is_before(clock); });
    block->writes[stream] = sequence_number;
  }
  if (access == Access::kKernelRead) block->kernel_reads[stream] = sequence_number;
  if (access != Access::kCopyWrite) execute_copies_into(block.get());
  return sequence_number;
}

at::Tensor get_kernel_operand(const at::Tensor& tensor, Access access) {
  if (tensor.is_cpu()) return tensor;
  record_access(tensor.storage(), access);
  return make_host_view(tensor, tensor.storage());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  refuse_forks();
  std::lock_guard lock(mutex);
  if (in_kernel || (!from.is_cpu() && !to.is_cpu())) {
    at::Tensor source = get_kernel_operand(from, Access::kKernelRead);
    get_kernel_operand(to, Access::kKernelWrite).copy_(source);
    return to;
  }
  bool is_to_device = from.is_cpu();
  at::Tensor host = (is_to_device ? from : to).detach();
  const at::Tensor& device_tensor = is_to_device ? to : from;
  if (!is_pinned(host.storage().data())) counters.pageable_bytes += host.nbytes();
  c10::DeviceIndex index = device_tensor.device().index();
  BlockPtr block = get_block(device_tensor.storage());
  at::Tensor view = make_host_view(device_tensor, block);
  uint64_t sequence_number = record_access(device_tensor.storage(), is_to_device ? Access::kCopyWrite : Access::kCopyRead);
  queue.push_back({is_to_device ? host : view, is_to_device ? view : host, is_to_device, block.get(), index,
                   get_current_stream_id(index), sequence_number});
  if (!non_blocking) synchronize(index);
  return to;
}

// Synchronization

std::atomic<bool> are_background_waits_blocked = false;

void delay_background_wait(const Event& event) {
  if (event.stream >= kDeviceCount && gettid() != owner) are_background_waits_blocked.wait(true);
}

// Records that the host has seen `event` complete. Only the default stream inherits that order: a side stream must
// wait explicitly, so that an unrelated `.item()` cannot hide a missing wait.
void observe_event(const Event& event) { stream_clocks[event.index].merge(event.clock); }

bool is_awaited_by(const QueuedCopy& copy, const Event& event) { return copy.stream == event.stream && copy.is_before(event.clock); }

// Completes the copies that `is_selected`, in the order in which they were queued.
void complete_copies(c10::DeviceIndex index, auto is_selected) {
  counters.synchronizations += 1;
  counters.contexts |= 1 << index;
  std::list<QueuedCopy> completed;  // freeing a tensor can run arbitrary code, which must not happen during the loop
  for (auto next = queue.begin(); next != queue.end();) {
    auto copy = next++;
    if (!is_selected(*copy)) continue;
    // A write that is still queued for the source of a copy to the host did not wait for that copy.
    if (!copy->is_to_device && copy->block) execute_copies_into(copy->block);
    if (!copy->is_to_device || copy->block) copy->to.copy_(copy->from);
    completed.splice(completed.end(), queue, copy);
  }
}

void synchronize_event(const Event& event) {
  refuse_forks();
  std::lock_guard lock(mutex);
  complete_copies(event.index, [&](auto& copy) { return is_awaited_by(copy, event); });
  observe_event(event);
}

bool query_event(const Event& event) {
  std::lock_guard lock(mutex);
  if (std::any_of(queue.begin(), queue.end(), [&](auto& copy) { return is_awaited_by(copy, event); })) return false;
  observe_event(event);
  return true;
}

std::multimap<c10::DeviceIndex, StreamId> side_streams;

void synchronize_device(c10::DeviceIndex index) {
  refuse_forks();
  std::lock_guard lock(mutex);
  complete_copies(index, [&](auto& copy) { return copy.index == index; });
  for (auto [stream_index, stream] : side_streams) {
    if (stream_index == index) observe_event(record_event(make_stream(index, stream)));
  }
}

// Tensors

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  c10::DeviceGuard guard(storage.device());
  std::lock_guard lock(mutex);
  at::DataPtr memory = device_allocator.allocate(nbytes);
  if (size_t kept = std::min(nbytes, storage.nbytes())) {
    record_access(storage, Access::kKernelRead);
    device_allocator.copy_data(memory.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(nbytes);
}

void fit_storage(const at::Tensor& tensor) {
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef size, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() != size) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    fit_storage(tensor);
  }
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  fit_storage(tensor);
  return tensor;
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kKeys, c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only CPU tensors can be pinned");
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(size, &device_allocator, kKeys, c10::dtype_or_default(dtype), format);
}

// Random numbers

// A seed and an offset, in the 16 bytes of CUDA's generator, which DTensor takes apart.
struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index) : c10::GeneratorImpl(at::Device(kDevice, index), kKeys) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom()), state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::empty({sizeof state}, at::kByte);
    std::memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    std::memcpy(twin->state, state, sizeof state);
    return twin;
  }
};

// Kernels

// Returns the index of the device on which the operation runs.
c10::DeviceIndex check_devices(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<at::Device> seen;
  for (size_t number = 0; number < arguments.size(); ++number) {
    const c10::IValue& argument = arguments[number];
    if (op.schema().arguments()[number].name() == "indices") continue;  // CUDA takes those from the host too
    for (const c10::IValue& item : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (!item.isTensor() || !item.toTensor().defined()) continue;
      const at::Tensor& tensor = item.toTensor();
      if (tensor.is_cpu() && tensor.dim() == 0) continue;
      TORCH_CHECK(tensor.device() == seen.value_or(tensor.device()), "Expected all tensors to be on the same device in ",
                  op.schema().name(), ", but found ", *seen, " and ", tensor.device());
      seen = tensor.device();
    }
  }
  return seen ? seen->index() : -1;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_forks();
  std::lock_guard lock(mutex);
  size_t count = op.schema().arguments().size();
  c10::DeviceIndex index = check_devices(op, torch::jit::last(*stack, count));
  at::Generator drawing = default_generator(index), cpu = at::detail::getDefaultCPUGenerator();
  for (auto argument = stack->end() - count; argument != stack->end(); ++argument) {
    if (argument->isGenerator()) {
      drawing = argument->toGenerator();
      TORCH_CHECK(drawing.device().type() == kDevice, "Expected a generator of the device, not of ", drawing.device());
      *argument = c10::IValue();
    }
  }
  std::optional<at::Tensor> cpu_state;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    cpu_state = cpu.get_state();
    cpu.set_current_seed((drawing.current_seed() * 0x9E3779B97F4A7C15 + drawing.get_offset() * 0xBF58476D1CE4E5B9) >> 32);
    drawing.set_offset(drawing.get_offset() + 4);
  }
  auto leave = c10::make_scope_exit([&, before = std::exchange(in_kernel, true)] {
    in_kernel = before;
    if (cpu_state) cpu.set_state(*cpu_state);
  });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// What torch asks of a device

struct Guard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return kDevice; }
  at::Device getDevice() const override { return current_device(); }
  at::Device exchangeDevice(at::Device device) const override { return {kDevice, std::exchange(current_index, device.index())}; }
  void setDevice(at::Device device) const override { current_index = device.index(); }
  void uncheckedSetDevice(at::Device device) const noexcept override { current_index = device.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Stream getStream(at::Device device) const override {
    return make_stream(resolved(device.index()), get_current_stream_id(resolved(device.index())));
  }
  c10::Stream getDefaultStream(at::Device device) const override { return make_stream(resolved(device.index()), 0); }
  c10::Stream getNewStream(at::Device device, int) const override {
    std::lock_guard lock(mutex);
    auto [index, id] = *side_streams.emplace(resolved(device.index()), kDeviceCount + side_streams.size());
    return make_stream(index, id);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::Stream previous = getStream(stream.device());
    current_streams[previous.device_index()] = get_stream_id(stream);
    return previous;
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = record_event(stream);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& stream) const override {
    std::lock_guard lock(mutex);
    if (event) stream_clocks[get_stream_id(stream)].merge(read_event(event).clock);
  }
  // Without `override`, because older torch releases do not declare it.
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const {
    Event event = record_event(source);
    block(&event, waiter);
  }
  bool queryEvent(void* event) const override { return !event || query_event(read_event(event)); }
  bool queryStream(const c10::Stream& stream) const override { return query_event(record_event(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override {
    Event event = record_event(stream);
    synchronizeEvent(&event);
  }
  void synchronizeEvent(void* event) const override {
    if (!event) return;
    Event recorded = read_event(event);
    delay_background_wait(recorded);
    synchronize_event(recorded);
  }
  void synchronizeDevice(c10::DeviceIndex index) const override { synchronize_device(resolved(index)); }

  // Returns a copy, because another thread may record the event again.
  static Event read_event(void* event) {
    refuse_forks();
    std::lock_guard lock(mutex);
    return *static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override { resize_storage(storage, nbytes); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
REGISTER_ALLOCATOR(kDevice, &device_allocator);
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", [](const at::Tensor& from, const at::Tensor& to) {
    return copy_from(from, to.resize_(from.sizes()), false);
  });
  library.impl("_local_scalar_dense", [](const at::Tensor& tensor) {
    synchronize(tensor.device().index());
    return get_kernel_operand(tensor, Access::kCopyRead).item();
  });
  // Lets `tensor.data = ...` cross between the host and the device, as it can with CUDA.
  library.impl("_has_compatible_shallow_copy_type", [](const at::Tensor& one, const at::Tensor& other) {
    return !one.is_meta() && !other.is_meta() && one.layout() == other.layout();
  });
  library.impl("record_stream", [](at::Tensor& tensor, at::Stream stream) {
    std::lock_guard lock(mutex);
    if (BlockPtr block = get_block(tensor.storage())) block->recorded_streams.insert(get_stream_id(stream));
  });
}

TORCH_LIBRARY(simulated, library) {
  library.def("set_background_waits_blocked", [](bool is_blocked) {
    are_background_waits_blocked = is_blocked;
    are_background_waits_blocked.notify_all();
  });
}

}  // namespace

at::Tensor on_host(const at::Tensor& tensor) { return get_kernel_operand(tensor, Access::kKernelWrite); }

void synchronize(c10::DeviceIndex index) {
  refuse_forks();
  synchronize_event(record_event(make_stream(resolved(index), get_current_stream_id(resolved(index)))));
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto generators = [] {
    std::vector<at::Generator> made;
    for (c10::DeviceIndex each = 0; each < kDeviceCount; ++each) made.push_back(at::make_generator<Generator>(each));
    return made;
  }();
  refuse_forks();
  return generators.at(resolved(index));
}

}  // namespace simulated
