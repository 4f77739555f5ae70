// Gives a CPU build of PyTorch `cuda` devices. Each operation runs the CPU's kernel on the same
// memory, and behaves like a GPU's where that can hide or cause a mistake: devices do not mix, the
// host's waits are counted, TF32 rounds its operands, and sums by atomics do not repeat exactly.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <random>
#include <set>

#include "machine.h"

using namespace at;

namespace {

Device current() { return {kCUDA, DeviceIndex(current_device())}; }

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* address = device_malloc(bytes);
    return {address, address, device_free, current()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
} memory;

struct PinnedMemory : Memory {
  DataPtr allocate(size_t bytes) override {
    void* address = pinned_malloc(bytes);
    return {address, address, device_free, kCPU};
  }
} pinned_memory;

// Like CUDA's guard, it goes back to the earlier device without making a context there.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return current(); }
  void setDevice(Device to) const override { set_device(to.index(), false); }
  void uncheckedSetDevice(Device to) const noexcept override { setDevice(to); }
  Device exchangeDevice(Device to) const override {
    const Device before = current();
    setDevice(to);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override { ++state.waits; }
  void synchronizeDevice(DeviceIndex) const override { ++state.waits; }
};

// The same memory, as a tensor of another device.
Tensor seen_on(Device device, const Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* p) { delete (Storage*)p; }, device);
  Storage storage({}, owner->nbytes(), std::move(data), &memory, true);
  const DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor seen = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  seen.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  if (device.is_cpu()) seen.storage().unsafeGetStorageImpl()->set_allocator(c10::GetCPUAllocator());
  return seen;
}

IValue mapped(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t k = 0; k < list.size(); ++k) list.set(k, mapped(list.get(k), change));
  return list;
}

using Names = const std::set<std::string>;
Names WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "_unique2",
               "unique_dim", "unique_consecutive", "bincount", "repeat_interleave"};
Names PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"};
Names SQUARING = {"baddbmm_", "_index_put_impl_", "sum"};
Names CONVOLUTIONS = {"convolution", "convolution_backward"};
// Attention runs unfused here, so softmax's backward pass stands for that of the fused kernels.
Names ATOMICS = {"convolution_backward", "_softmax_backward_data", "index_add", "index_add_",
                 "scatter_add", "scatter_add_", "nll_loss_forward", "nll_loss2d_forward"};

bool uses_tf32(const std::string& name) {
  const auto allows = [](Float32Op op) {
    return globalContext().float32Precision(Float32Backend::CUDA, op) == Float32Precision::TF32;
  };
  return PRODUCTS.count(name) ? allows(Float32Op::MATMUL)
                              : CONVOLUTIONS.count(name) && allows(Float32Op::CONV);
}

Tensor in_tf32(const Tensor& tensor) {
  if (tensor.scalar_type() != kFloat || tensor.dim() < 2) return tensor;
  return tensor.contiguous().view(kInt).add(0x1000).bitwise_and(~0x1FFF).view(kFloat);
}

// Changes the last bit of half the elements. A 16-bit sum is made in float32 and then rounded,
// which changes it far more seldom than the 1 in 64 that it does here.
void perturb(const Tensor& tensor) {
  if (!tensor.is_floating_point() || !tensor.is_non_overlapping_and_dense()) return;
  static thread_local std::minstd_rand random;
  const size_t size = tensor.itemsize(), odds = size == 2 ? 64 : 2;
  auto* low = static_cast<unsigned char*>(tensor.data_ptr());
  for (int64_t left = tensor.numel(); left--; low += size)
    if (*low && random() / 8 % odds == 0) *low ^= 1;  // Zero and infinity end in a zero byte.
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const auto* returned = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((returned && !returned->isWrite()) || name == "set_" || name == "is_set_to")
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);  // It reads no element.
  if (name == "record_stream") return stack->resize(stack->size() - 2);
  const size_t first = stack->size() - schema.arguments().size();
  if (state.dry && SQUARING.count(name) && returned) {
    if (schema.arguments().back().is_out()) (*stack)[first] = stack->back();
    return stack->resize(first + 1);
  }

  c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset);
  std::optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> written;  // as given, and as the CPU sees it
  const bool copies = name == "copy_", rounds = uses_tf32(name);
  bool waits = WAITS.count(name);
  for (size_t k = 0; k < schema.arguments().size(); ++k) {
    const auto& argument = schema.arguments()[k];
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    IValue& value = (*stack)[first + k];
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    if (value.isDevice()) {
      device = value.toDevice().has_index() ? value.toDevice() : current();
      value = Device(kCPU);
    }
    value = mapped(value, [&](const Tensor& tensor) {
      const bool indexes = argument.name() == "indices";
      waits |= indexes && tensor.scalar_type() == kBool && name != "index";  // which has waited
      if (!tensor.is_cuda()) {
        TORCH_CHECK(copies || indexes || !(tensor.dim() || writes), "Expected all tensors to be on ",
                    "the same device, but ", name, "'s ", argument.name(), " is on the cpu");
        waits |= copies ? !stack->back().toBool() : indexes;
        if (writes) written.emplace_back(tensor, tensor);
        return tensor;
      }
      TORCH_CHECK(copies || !device || *device == tensor.device(), "Expected all tensors to be on ",
                  "the same device, but ", name, " has them on ", *device, " and ", tensor.device());
      device = device.value_or(tensor.device());
      const Tensor seen = seen_on(kCPU, tensor);
      if (writes) written.emplace_back(tensor, seen);
      return rounds && !writes ? in_tf32(seen) : seen;
    });
  }
  state.waits += waits;
  const Device home = device.value_or(current());
  const c10::DeviceGuard there(home);

  // Whatever the CPU's kernel allocates is the device's memory, so results are copied over to it.
  const auto adopted = [&](const Tensor& tensor) {
    Storage storage({}, tensor.storage().nbytes(), &memory, true);
    memcpy(storage.mutable_data(), tensor.storage().data(), storage.nbytes());
    Tensor result = seen_on(home, tensor);
    result.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
    return result;
  };
  op.callBoxed(stack);
  for (size_t k = first; k < stack->size(); ++k) {
    (*stack)[k] = mapped((*stack)[k], [&](const Tensor& result) {
      if (k == first && ATOMICS.count(name)) perturb(result);
      for (const auto& [given, seen] : written)
        if (seen.is_same(result)) return given;
      return adopted(result);
    });
  }
  for (const auto& [given, seen] : written) {  // An `out` argument may have been resized.
    auto* own = given.unsafeGetTensorImpl();
    if (seen.storage().data() != given.storage().data()) {
      Storage grown({}, seen.storage().nbytes(), &memory, true);
      memcpy(grown.mutable_data(), seen.storage().data(), grown.nbytes());
      own->set_storage_keep_dtype(std::move(grown));
    }
    if (given.sizes() != seen.sizes() || given.strides() != seen.strides())
      own->set_sizes_and_strides(seen.sizes(), seen.strides(), seen.storage_offset());
  }
}

const DispatchKeySet ON_CUDA(DispatchKey::CUDA);

Tensor empty_on_cuda(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>,
                     std::optional<MemoryFormat> format) {
  const c10::OptionalDeviceGuard there(device && device->has_index() ? device : std::nullopt);
  return at::detail::empty_generic(size, &memory, ON_CUDA, dtype_or_default(dtype), format);
}

Tensor strided_on_cuda(IntArrayRef size, IntArrayRef strides, std::optional<ScalarType> dtype,
                       std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard there(device && device->has_index() ? device : std::nullopt);
  return at::detail::empty_strided_generic(size, strides, &memory, ON_CUDA, dtype_or_default(dtype));
}

// A collective goes to the process group's backend for CUDA, which is then gloo on host memory.
void communicate(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  std::vector<std::pair<Tensor, Tensor>> pairs;
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t k = first; k < stack->size(); ++k) {
    (*stack)[k] = mapped((*stack)[k], [&](const Tensor& tensor) {
      return tensor.is_cuda() ? pairs.emplace_back(tensor, seen_on(kCPU, tensor)).second : tensor;
    });
  }
  op.redispatchBoxed(keys.remove(DispatchKey::BackendSelect), stack);
  for (size_t k = first; k < stack->size(); ++k) {
    (*stack)[k] = mapped((*stack)[k], [&](const Tensor& result) {
      for (const auto& [given, seen] : pairs)
        if (seen.is_same(result)) return given;
      return result;
    });
  }
}

const bool registered = (c10::SetAllocator(kCUDA, &memory), true);

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return state.contexts >> index & 1; }
  DeviceIndex deviceCount() const override { return 2; }
  DeviceIndex getCurrentDevice() const override { return ::current_device(); }
  DeviceIndex current_device() const override { return ::current_device(); }
  Device getDeviceFromPtr(void* at) const override { return {kCUDA, DeviceIndex(::device_of(at))}; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* at) const override { return ::device_of(at) == PINNED; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// FSDP2 frees and refills a parameter's memory in place.
extern "C" void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  const c10::DeviceGuard there(storage->device());
  DataPtr data = memory.allocate(bytes);
  if (const size_t kept = std::min(bytes, storage->nbytes())) memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}

TORCH_LIBRARY_IMPL(_, CUDA, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty_on_cuda);
  m.impl("empty_strided", strided_on_cuda);
  // These have kernels for every device, which would look for CUDA's own code.
  for (auto name : {"copy_", "convolution", "convolution_backward", "native_layer_norm",
                    "native_group_norm", "addmm_", "baddbmm_"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (auto name : {"allreduce_", "broadcast_", "allgather_", "_allgather_base_", "barrier",
                    "allgather_into_tensor_coalesced_", "_reduce_scatter_base_", "gather_",
                    "reduce_scatter_tensor_coalesced_", "scatter_"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&communicate>());
}
