// The parts of CUDA that a CPU build of PyTorch lacks: a device guard, an allocator, generators and kernels.
// A "cuda" tensor lives in host memory. Each kernel checks CUDA's rules, and then runs the CPU's kernel on that memory.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <cstring>

using namespace c10;
using at::Tensor;

// What is special about an operator. `Rule` in operators.py has the same values and explains them.
enum Rule { METADATA = 1, HOST_SCALARS = 2, INDEXES = 4, COPIES = 8, WAITS = 16, ALLOCATES = 32, FLOATS_ONLY = 64 };
enum Activity { LAUNCH, SYNC };

// Python reads and writes these through ctypes.
extern "C" {
int sim_devices = 2;
int sim_warns = 0;       // whether a synchronisation warns, as under torch.cuda.set_sync_debug_mode
int sim_sizes_only = 0;  // whether large tensors are allocated without being read or written
int64_t sim_capacity = 0;
std::atomic<int64_t> sim_used[8], sim_peak[8];
void (*sim_listener)(int event, const char* op) = nullptr;
}

static thread_local DeviceIndex current = 0;
constexpr int64_t LARGE = 1 << 16;

static void report(Activity event, const std::string& op) {
  if (event == SYNC && sim_warns) TORCH_WARN("called a synchronizing CUDA operation");
  if (sim_listener) sim_listener(event, op.c_str());
}

// Devices. All work is done at once, so streams and events have nothing to do.

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device getDevice() const override { return Device(kCUDA, current); }
  Device exchangeDevice(Device d) const override {
    auto old = getDevice();
    setDevice(d);
    return old;
  }
  void setDevice(Device d) const override {
    TORCH_CHECK(d.index() < sim_devices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(d);
  }
  void uncheckedSetDevice(Device d) const noexcept override {
    if (d.index() >= 0) current = d.index();
  }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice()); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return sim_devices; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Memory. A GPU's new memory holds whatever was there before, so here it holds NaN.

struct Memory : Allocator {
  struct Block {
    void* data;
    int64_t size;
    int device;
    bool mapped;
  };
  static void release(void* pointer) {
    auto* block = (Block*)pointer;
    sim_used[block->device] -= block->size;
    if (block->mapped) munmap(block->data, block->size);
    else free(block->data);
    delete block;
  }
  DataPtr allocate(size_t bytes) override {
    int64_t size = (bytes + 511) / 512 * 512;  // PyTorch's CUDA allocator rounds in the same way
    TORCH_CHECK_WITH(OutOfMemoryError, sim_used[current] + size <= sim_capacity,
                     "CUDA out of memory (simulated). Tried to allocate ", size, " bytes, with ",
                     sim_used[current].load(), " of ", sim_capacity, " in use.");
    bool mapped = sim_sizes_only && size >= LARGE;  // a mapping takes no host memory until it is written
    void* data = nullptr;
    if (mapped) data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    else if (size) data = memset(aligned_alloc(512, size), sim_sizes_only ? 0 : 0xFF, size);
    sim_peak[current] = std::max<int64_t>(sim_peak[current], sim_used[current] += size);
    return {data, new Block{data, size, current, mapped}, &release, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
static Memory memory;

// Random numbers. Each device has a generator of its own.

struct Random : at::CPUGeneratorImpl {
  Random(DeviceIndex index) {
    device_ = Device(kCUDA, index < 0 ? current : index);
    key_set_ = DispatchKeySet(DispatchKey::CUDA);
  }
};
static auto* default_generators = new at::Generator[8];

struct CUDAHooks : at::CUDAHooksInterface {
  CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return sim_devices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Random>(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generators[index < 0 ? current : index];
  }
};
namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks);
}

// Kernels.

// Returns a CPU tensor that uses the same memory.
static Tensor on_host(const Tensor& t) {
  auto* kept = new Storage(t.storage());
  DataPtr data(kept->mutable_data(), kept, [](void* storage) { delete (Storage*)storage; }, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), kept->nbytes(), std::move(data), GetCPUAllocator(), true);
  Tensor host = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), t.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  return host;
}

// Returns a new tensor on the current device, with the shape of `host` and, if `filled`, its values.
static Tensor on_device(const Tensor& host, bool filled) {
  Tensor t = at::detail::empty_strided_generic(host.sizes(), host.strides(), &memory, DispatchKeySet(DispatchKey::CUDA),
                                               host.scalar_type());
  if (filled && t.numel()) memcpy(t.mutable_data_ptr(), host.const_data_ptr(), t.storage().nbytes());
  return t;
}

// Applies `f` to an argument that is a tensor, or to each tensor in a list.
template <class F>
static IValue map_tensors(const IValue& value, F f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), f));
  return list;
}

struct Kernel : OperatorKernel {
  int rules;
  Kernel(int rules) : rules(rules) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
    const auto& schema = op.schema();
    const auto& name = schema.name();
    size_t first = stack->size() - schema.arguments().size();
    std::vector<IValue> given(stack->begin() + first, stack->end());

    // Find the device, and whether only the sizes of the results are needed.
    std::optional<Device> device;
    bool sizes_only = rules & ALLOCATES;
    for (auto& value : given) {
      map_tensors(value, [&](const Tensor& t) {
        if (t.is_cuda() && !device) device = t.device();
        sizes_only |= sim_sizes_only && t.numel() >= LARGE && t.is_floating_point();
        return t;
      });
      if (value.isDevice() && value.toDevice().is_cuda()) device = value.toDevice();
    }
    struct Restore {
      DeviceIndex old = current;
      ~Restore() { current = old; }
    } restore;
    if (device) Guard().setDevice(*device);
    Device here(kCUDA, current);
    if (rules & METADATA) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);

    bool waits = rules & WAITS, launches = !(rules & ALLOCATES) && name != "aten::_local_scalar_dense";
    if (rules & COPIES) {
      auto &to = given[0].toTensor(), &from = given[1].toTensor();
      bool non_blocking = given[2].toBool();
      launches = to.numel() && to.device() == from.device();
      waits = to.numel() && (to.is_cpu() || from.is_cpu()) && !non_blocking;
    }

    // Check each argument against CUDA's rules, and replace it with one that the CPU's kernel takes.
    std::vector<std::pair<Tensor, Tensor>> written;
    at::Generator own_generator, host_generator;
    for (size_t i = 0; i < given.size(); i++) {
      const auto& argument = schema.arguments()[i];
      bool writes = argument.alias_info() && argument.alias_info()->isWrite();
      bool is_index = (rules & INDEXES) && argument.name() == "indices";
      IValue& slot = (*stack)[first + i] = map_tensors(given[i], [&](const Tensor& t) {
        TORCH_CHECK(!(rules & FLOATS_ONLY) || t.is_floating_point(), name, " on CUDA is not implemented for ", t.dtype());
        if (is_index && t.scalar_type() == kBool) {  // the host must count the mask, unless one number fills it
          bool fills = given.size() > 2 && given[2].isTensor() && given[2].toTensor().is_cpu() && !given[2].toTensor().dim();
          waits |= !fills && t.is_cuda();
        }
        if (is_index && t.is_cpu()) {
          TORCH_CHECK(given[0].toTensor().is_cuda(), "indices should be either on cpu or on the same device");
          waits = true;
        } else if (t.device() != here && !(rules & COPIES)) {
          TORCH_CHECK(!(rules & INDEXES) || (i && !is_index),
                      "indices should be either on cpu or on the same device as the indexed tensor");
          TORCH_CHECK(t.is_cpu() && !t.dim() && !writes && (rules & HOST_SCALARS),
                      "Expected all tensors to be on the same device, but found at least two devices, ", here, " and ",
                      t.device(), "! (", name, ", ", argument.name(), ")");
        }
        if (!t.is_cuda() && !(sizes_only && t.dim())) return t;
        Tensor host = sizes_only ? Tensor(at::detail::empty_strided_meta(t.sizes(), t.strides(), t.scalar_type())) : on_host(t);
        if (writes) written.emplace_back(t, host);
        return host;
      });
      if (slot.isDevice()) slot = Device(sizes_only ? kMeta : kCPU);
      if (!sizes_only && argument.name() == "generator") {
        own_generator = slot.isNone() ? at::detail::getCUDAHooks().getDefaultGenerator(current) : slot.toGenerator();
        TORCH_CHECK(own_generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
        host_generator = at::detail::createCPUGenerator();
        host_generator.set_state(own_generator.get_state());
        slot = host_generator;
      }
    }
    if (waits) report(SYNC, name);
    if (launches) report(LAUNCH, name);

    bool in_place = name.back() == '_' && schema.returns().size() < 2;
    if (sizes_only && in_place) {
      stack->resize(first + schema.returns().size());
    } else {
      impl::ExcludeDispatchKeyGuard plain(autocast_dispatch_keyset | autograd_dispatch_keyset_with_ADInplaceOrView);
      op.callBoxed(stack);
    }

    // Bring the results back to the device. The kernel may have resized an `out` argument.
    if (host_generator.defined()) own_generator.set_state(host_generator.get_state());
    for (auto& [t, host] : written) {
      if (sizes_only ? host.numel() > t.numel() : host.storage().data() != t.storage().data()) {
        t.storage().set_data_ptr_noswap(memory.allocate(host.storage().nbytes()));
        t.storage().set_nbytes(host.storage().nbytes());
        if (!sizes_only) memcpy(t.storage().mutable_data(), host.storage().data(), host.storage().nbytes());
      }
      if (t.sizes() != host.sizes() || t.strides() != host.strides())
        t.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
    for (size_t i = first; i < stack->size(); i++)
      (*stack)[i] = map_tensors((*stack)[i], [&](const Tensor& result) {
        for (auto& [t, host] : written)
          if (host.is_same(result)) return t;
        return rules & COPIES ? result : on_device(result, !sizes_only);
      });
  }
};

// What Python calls.

extern "C" void sim_register(const char* name, int rules) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  SetAllocator(kCUDA, &memory);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(rules)));
}

extern "C" void sim_set_default_generator(int index, GeneratorImpl* generator) {
  default_generators[index] = at::Generator(intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}

// Makes a device the current one, unless `index` is negative, and returns the one that was current.
extern "C" int sim_exchange_device(int index) {
  int before = current;
  if (index >= 0) current = index;
  return before;
}
